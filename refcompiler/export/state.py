"""Makes `torch.export` record what a forward does to its model, or says what it cannot record.

Export sees only ops. It misses `.data`, a `contiguous()` that has nothing to do, and assignments
such as `self.total = self.total + x`. While a model is traced, `recorded` turns these into ops.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode

from refcompiler import torch_compat
from refcompiler.errors import ExportError, warn
from refcompiler.export.attributes import Snapshot
from refcompiler.ir import graphs
from refcompiler.options import limits
from refcompiler.torch_compat import pytree

_DATA: Any = torch.Tensor.data


@contextlib.contextmanager
def recorded(model: nn.Module, most_nodes: int) -> Iterator[None]:
    """Within this block, a call of the model keeps its state by in-place ops."""
    recorder, untouched = _Recorder(most_nodes), Snapshot(self=model)
    try:
        with (
            model.register_forward_pre_hook(recorder.begin, prepend=True, with_kwargs=True),
            model.register_forward_hook(recorder.end, with_kwargs=True),
            torch_compat.export_ignores_assignments(),
            recorder,
        ):
            yield
    finally:
        untouched.restore()  # the recorder's own snapshot holds export's fake weights
        recorder.undo_writes()
    if recorder.lost:
        warn(
            f"forward changes {', '.join([*dict.fromkeys(recorder.lost)][:3])}, but a compiled "
            "module does not: it keeps only the model's tensors, of fixed shape and dtype, from "
            "call to call. If that matters, use ir='torch_compile'"
        )


class _Recorder(TorchFunctionMode):
    def __init__(self, most_nodes: int) -> None:
        super().__init__()
        self._most_nodes = most_nodes
        self.lost: list[str] = []  # the changes that the graph does not make
        self._before: Snapshot | None = None
        # Export fakes parameters and buffers, but really writes to any other tensor that it meets.
        self._real: dict[int, tuple[torch.Tensor, int, torch.Tensor]] = {}
        self._depth = 0  # a model may call itself
        self._read: dict[int, torch.Tensor] = {}  # by id; holding them keeps their ids unique
        self._repointed: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # after `old.data = new`

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # as for the branches of `torch.cond`
            return func(*args, **kwargs)
        if (tracing := get_proxy_mode()) is not None:  # stop a runaway model at the limit
            nodes = len(tracing.tracer.graph.nodes)
            limits.check(nodes, self._most_nodes, "the graph's count of nodes")
        if func == _DATA.__set__ and self._depth:
            self._repointed[id(args[0])] = args[0], self._current(args[1])
            return None
        if self._repointed:
            args, kwargs = self._current((args, kwargs))
        for x in graphs.tensors_in((args, kwargs)) if self._depth else ():
            if id(x) not in self._real and _is_real(x):
                with torch_compat.untraced():
                    self._real[id(x)] = x, torch_compat.version_of(x), x.detach().clone()
        result = args[0].detach() if func == _DATA.__get__ else func(*args, **kwargs)
        if getattr(func, "__name__", "") != "__get__" or torch.is_tensor(result):
            self._note_read((args, kwargs))
        if func is torch.Tensor.contiguous and result is args[0]:
            # Given other strides it would copy. `lowering.aliasing` reads this op, then drops it.
            return result.reshape_as(result)
        return result

    def _current(self, nest: Any) -> Any:
        return pytree.tree_map(lambda x: self._repointed.get(id(x), (x, x))[1], nest)

    def _note_read(self, nest: Any) -> None:
        self._read.update({id(x): x for x in graphs.tensors_in(nest)})

    def begin(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        self._depth += 1
        if self._depth == 1:
            self._read.clear()  # export has been through the weights
            self._arguments = Snapshot(args=args, kwargs=kwargs)
            self._before = Snapshot(self=model)
            with torch_compat.untraced():
                held = [x for x in graphs.tensors_in(self._before.values) if not x.is_inference()]
                self._versions = [(x, torch_compat.version_of(x)) for x in held]

    def end(self, model: nn.Module, args: Any, kwargs: Any, outputs: Any) -> Any:
        """Copy each reassigned tensor's new value into the old tensor, and undo the assignment."""
        if self._depth > 1:
            self._depth -= 1
            return None
        assert self._before is not None
        self.lost += _changes(self._arguments.values, self._values(args=args, kwargs=kwargs))
        before, after = self._before.values, self._values(self=model)
        changed = {name: after.get(name) for name in _changes(before, after)}
        # A recurrent layer lists its parameters again when they are replaced by fake ones.
        weights = {id(x) for x in model.parameters()}
        kept = [x for name, x in after.items() if name not in changed and id(x) in self._read]
        is_written = any(torch_compat.version_of(x) != version for x, version in self._versions)
        outputs = self._current(outputs) if self._repointed else outputs
        self._before.restore()
        self._depth, self._repointed, self._before = 0, {}, None
        self._note_read((outputs, changed))
        updates: dict[torch.Tensor, torch.Tensor] = {}
        for name, new in changed.items():
            old = before.get(name)
            if not (torch.is_tensor(old) and torch.is_tensor(new)):
                self.lost += [name] * (id(new) not in weights)
            elif id(old) not in self._read:  # a result that is stored, and never read back
                continue
            elif old.shape != new.shape:
                raise ExportError(
                    f"forward changes the shape of {name} from {list(old.shape)} to "
                    f"{list(new.shape)}, and a compiled module's state has a fixed shape; "
                    "allocate it whole, or use ir='torch_compile'"
                )
            elif (old.dtype, old.device) != (new.dtype, new.device):
                self.lost.append(f"the dtype or device of {name}")
            elif _shares_memory(old, kept):
                self.lost.append(f"{name}, whose old tensor has another name too")
            elif updates.setdefault(old, new) is not new:
                raise ExportError(
                    f"{name} starts as the same tensor as another attribute, and forward gives "
                    "them different values; let each start as a tensor of its own"
                )
            elif is_written and _shares_memory(new, (x for k, x in after.items() if k != name)):
                self.lost.append(f"{name}, which then shares memory with another attribute")
        return _commit(updates, outputs) if updates else outputs

    def _values(self, /, **roots: Any) -> dict[str, Any]:
        return self._current(Snapshot(**roots).values)

    def undo_writes(self) -> None:
        """Put back the values of the real tensors that tracing wrote to."""
        for tensor, version, content in reversed(self._real.values()):
            if torch_compat.version_of(tensor) != version and tensor.shape == content.shape:
                tensor.detach().copy_(content)


def _shares_memory(x: torch.Tensor, others: Iterable[Any]) -> bool:
    return any(torch.is_tensor(other) and torch_compat.is_alias(x, other) for other in others)


def _is_real(x: torch.Tensor) -> bool:
    is_plain = type(x) in (torch.Tensor, nn.Parameter) and not torch_compat.is_transformed(x)
    return is_plain and not x.is_inference()


def _commit(updates: Mapping[torch.Tensor, torch.Tensor], outputs: Any) -> Any:
    """Overwrite the old tensors. Whatever still needs one's old value gets a copy first."""

    def preserved(x: torch.Tensor) -> torch.Tensor:
        return x.clone() if any(torch_compat.is_alias(x, old) for old in updates) else x

    outputs, values = pytree.tree_map_only(torch.Tensor, preserved, (outputs, [*updates.values()]))
    for old, new in zip(updates, values, strict=True):
        old.detach().copy_(new)
    return outputs


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    def differs(old: Any, new: Any) -> bool:
        return old is not new and (torch.is_tensor(old) or torch.is_tensor(new) or old != new)

    return [name for name in {**before, **after} if differs(before.get(name), after.get(name))]

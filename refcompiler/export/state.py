"""Makes `torch.export` record what a forward does to its model, or says what it cannot record.

Export sees only ops. It misses `.data`, a `contiguous()` that has nothing to do, and assignments
such as `self.total = self.total + x`. While a model is traced, `recorded` turns these into ops.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from refcompiler import torch_compat
from refcompiler.errors import ExportError, warn
from refcompiler.ir import graphs
from refcompiler.torch_compat import pytree

_DATA: Any = torch.Tensor.data
_BOOKKEEPING = vars(nn.Module()).keys()
_VALUES = (torch.Tensor, int, float, str)


@contextlib.contextmanager
def recorded(model: nn.Module) -> Iterator[None]:
    """Within this block, a call of the model keeps its state by in-place ops."""
    recorder = _Recorder()
    with (
        model.register_forward_pre_hook(recorder.begin, prepend=True, with_kwargs=True),
        model.register_forward_hook(recorder.end, with_kwargs=True),
        torch_compat.export_ignores_assignments(),
        recorder,
    ):
        yield
    if recorder.lost:
        warn(
            f"forward changes {', '.join(recorder.lost[:3])}, but a compiled module keeps only "
            "tensors of a fixed shape between calls: each starts from the present value. "
            "If the result depends on that, use a buffer, or ir='torch_compile'"
        )


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.lost: list[str] = []  # the changes that the graph does not make
        self._depth = 0  # a model may call itself
        self._read: dict[int, torch.Tensor] = {}  # by id; holding them keeps their ids unique
        self._repointed: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # after `old.data = new`

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # as for the branches of `torch.cond`
            return func(*args, **kwargs)
        if func == _DATA.__set__ and self._depth:
            self._repointed[id(args[0])] = args[0], self._current(args[1])
            return None
        if self._repointed:
            args, kwargs = self._current((args, kwargs))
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
            self._tables = [(table, dict(table)) for _, table in _tables(model)]
            self._before = _values(model, args, kwargs)

    def end(self, model: nn.Module, args: Any, kwargs: Any, outputs: Any) -> Any:
        """Copy each reassigned tensor's new value into the old tensor, and undo the assignment."""
        if self._depth > 1:
            self._depth -= 1
            return None
        before, after = self._before, self._current(_values(model, args, kwargs))
        weights = {id(x) for x in model.parameters()}
        for table, content in self._tables:
            table.clear()
            table.update(content)
        changed = {name: new for name, new in after.items() if _differs(before.get(name), new)}
        outputs = self._current(outputs) if self._repointed else outputs
        self._depth, self._repointed = 0, {}
        self._note_read((outputs, changed))
        updates = {}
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
            elif (old.dtype, old.device) != (new.dtype, new.device) or name[:5] != "self.":
                self.lost.append(name)
            else:
                updates[old] = new
        return _commit(updates, outputs) if updates else outputs


def _commit(updates: Mapping[torch.Tensor, torch.Tensor], outputs: Any) -> Any:
    """Overwrite the old tensors. Whatever still needs one's old value gets a copy first."""

    def preserved(x: torch.Tensor) -> torch.Tensor:
        return x.clone() if any(torch_compat.is_alias(x, old) for old in updates) else x

    outputs, values = pytree.tree_map_only(torch.Tensor, preserved, (outputs, [*updates.values()]))
    for old, new in zip(updates, values, strict=True):
        old.detach().copy_(new)
    return outputs


def _tables(model: nn.Module) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each dict that holds attributes of the model or of a submodule, with that module's path."""
    for path, module in model.named_modules(prefix="self"):
        for table in (vars(module), *torch_compat.weight_tables(module)):
            yield path, table


def _values(model: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    """Every tensor, number and string that the model or its arguments hold, by its Python name."""
    nests = {"args": args, "kwargs": kwargs}
    for path, table in _tables(model):
        nests.update({f"{path}.{key}": x for key, x in table.items() if key not in _BOOKKEEPING})
    return {
        name + pytree.keystr(path): leaf
        for name, nest in nests.items()
        for path, leaf in torch_compat.leaves_with_paths(nest)
        if isinstance(leaf, _VALUES)
    }


def _differs(old: Any, new: Any) -> bool:
    return old is not new and (torch.is_tensor(old) or torch.is_tensor(new) or old != new)

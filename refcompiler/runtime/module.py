"""The `nn.Module` that compilation returns."""

import collections
import contextlib
import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule

from refcompiler import torch_compat
from refcompiler.errors import InputError, OptionError, StorageError, out_of_memory, warn
from refcompiler.ir import memory
from refcompiler.ir.precision_report import PrecisionReport
from refcompiler.options.settings import Settings
from refcompiler.partitioning import SupportSummary
from refcompiler.runtime import cuda_graphs, runners, streams
from refcompiler.runtime.buffers import HasBuffers
from refcompiler.runtime.convention import CallingConvention
from refcompiler.runtime.segment import Segment

_MAX_CHECKED_SHAPES = 1024
_MODULE_ATTRIBUTES = vars(nn.Module()).keys() - {"_modules", "_buffers"}  # its hooks, mostly


class CompiledModule(HasBuffers):
    """Checks a call's arguments, runs the segments, and returns what the model would.

    Its children are its segments, and any variants that it holds for other sizes. It computes no
    gradients.
    """

    def __init__(
        self,
        convention: CallingConvention,
        body: GraphModule,
        summary: SupportSummary,
        precisions: PrecisionReport | None,
        settings: Settings,
        shows_state: bool = True,
    ) -> None:
        super().__init__()
        for name, child in body.named_children():
            self.add_module(name, child)
        self.train(False)
        assert settings.device is not None
        self.convention, self.summary, self.precisions = convention, summary, precisions
        self.settings, self.device = settings, settings.device
        self._device_type = settings.device.type
        self._returns_one = convention.out_spec is not None and convention.out_spec.is_leaf()
        self.trained_weight: str | None = None
        self._has_warned = False
        specs = enumerate(convention.signature.specs)
        self._only_read = [i for i, spec in specs if spec.dtype and i not in convention.mutated]
        self._checks_strides = any(spec.strides for spec in convention.signature.specs)
        # A call that writes must not run between another's reads and writes. Under `torch.compile`
        # the buffers belong to the model, whose other graphs and shapes have modules of their own.
        self.write_lock: streams.WriteLock | None = None
        if convention.state or convention.mutated:
            lock_for = streams.WriteLock if convention.call else streams.shared_write_lock
            self.write_lock = lock_for(self.device)
        self._checked: set[Hashable] = set()
        self._others: tuple[CompiledModule, ...] = ()
        self._chosen: dict[Hashable, CompiledModule] = {}  # the other variant for each shape seen
        self._body = body.forward  # a bound method, since a module would become a child
        self.runner = runners.choose(body, convention, settings)
        segments = [child for child in self.modules() if isinstance(child, Segment)]
        self.executor = segments[0].engine.executor if segments else "pytorch"
        # With no PyTorch ops a call has no side effects and cannot fail on its data. It may then
        # start before the weight guard has run, and be thrown away if the weights changed.
        is_replayed = isinstance(self.runner, runners.CudaGraphRunner)
        self.can_start_early = is_replayed and not summary.fallbacks and self.write_lock is None
        for name, view in convention.buffers.items() if shows_state else ():
            self.add_state(name, convention.state, view)

    @property
    def body(self) -> GraphModule:
        """The module that calls the segments."""
        return self._body.__self__  # type: ignore[attr-defined]

    @property
    def graph(self) -> Graph:
        """The graph that calls the segments."""
        return self.body.graph

    def variants(self) -> list["CompiledModule"]:
        """This module, and those that it holds for the sizes that its own graph excludes."""
        return [self, *self._others]

    def hold(self, others: Sequence["CompiledModule"]) -> None:
        """Pass calls of other sizes to these modules, which then work on this one's state."""
        self._others = tuple(_with_state(x, self.convention.state, False) for x in others)
        for number, other in enumerate(self._others, start=2):
            other.write_lock = self.write_lock or other.write_lock
            other.trained_weight = self.trained_weight
            self.add_module(f"_variant_{number}", other)

    # Hooks still run. This skips only the wrapper that supports `Module.compile`, to save time.
    __call__ = torch_compat.call_module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        convention = self.convention
        assert convention.call is not None
        inputs = convention.call.flatten(args, kwargs)
        if self._others and (variant := self._choose(inputs)) is not self:
            return variant.forward(*args, **kwargs)
        key = self.check(inputs)
        if torch_compat.is_transforming():
            raise InputError("a compiled module cannot run under vmap, grad or forward-mode AD")
        if torch.is_autocast_enabled(self._device_type):
            warn("torch.autocast around the call has no effect; compile with enable_autocast=True")
        state = map(torch_compat.storage_address, convention.state)
        if convention.state and not set(_addresses(inputs)).isdisjoint(state):
            raise InputError("an input shares memory with the module's own state; pass a copy")
        if convention.mutated and (pair := self.overlap(inputs)):
            written, other = (convention.signature.specs[index].name for index in pair)
            raise InputError(
                f"the model writes to input {written!r}, which shares memory with input "
                f"{other!r}; pass a copy of one"
            )
        outputs = self.run(inputs, key)
        if self._returns_one:
            return outputs[0]
        assert convention.out_spec is not None
        return convention.out_spec.unflatten(outputs)

    def _choose(self, inputs: Sequence[Any]) -> "CompiledModule":
        key = cuda_graphs.shape_key(inputs)
        with contextlib.suppress(KeyError, TypeError):
            return self if key in self._checked else self._chosen[key]
        specs = self.convention.signature.specs
        shapes = {x.name: tuple(x.measure(given)) for x, given in zip(specs, inputs, strict=True)}
        for variant in self.variants():
            if variant.convention.signature.accepts(inputs):
                if len(self._chosen) >= _MAX_CHECKED_SHAPES:
                    self._chosen.clear()
                return self if variant is self else self._chosen.setdefault(key, variant)
        listed = ", ".join(f"{name!r} of shape {shape}" for name, shape in shapes.items() if shape)
        raise InputError(
            f"the module was not compiled for {listed}; refcompiler.explain lists its shapes"
        )

    def check(self, inputs: Sequence[Any]) -> Hashable:
        """Raise `InputError` unless the flat inputs fit, and return a key for their shapes."""
        key = cuda_graphs.shape_key(inputs)
        try:
            known = key in self._checked
        except TypeError:  # an unhashable argument, which the signature will name
            known = False
        if not known or self._checks_strides:
            self.convention.signature.check(inputs)
            if len(self._checked) >= _MAX_CHECKED_SHAPES:
                self._checked.clear()
            self._checked.add(key)
        return key

    def run(self, inputs: Sequence[Any], key: Hashable) -> Sequence[Any]:
        """Run on flat inputs, given their key from `check`."""
        if self.write_lock is None:
            return self.runner.write_back(inputs, self.compute(inputs, key))
        with self.write_lock:
            return self.runner.write_back(inputs, self.compute(inputs, key))

    def compute(self, inputs: Sequence[Any], key: Hashable) -> Sequence[Any]:
        """Run the segments. It may be repeated, until `runner.write_back` ends the call."""
        if torch.is_grad_enabled():
            self._warn_of_gradients(inputs)
            with torch.no_grad():
                return self.compute(inputs, key)
        try:
            return self.runner.compute(inputs, key)
        except torch.OutOfMemoryError as error:
            raise out_of_memory("running the module", error) from None
        except ZeroDivisionError as error:  # PyTorch traces a dynamic size as if it were not 0
            raise InputError("the traced graph divides by a size, which is 0 here") from error

    def module(self) -> "CompiledModule":
        """Return self, so that Torch-TensorRT's idiom `load(path).module()` works."""
        return self

    def become(self, other: "CompiledModule") -> None:
        """Take over another's segments and state, and keep this one's hooks."""
        vars(self).update({k: x for k, x in vars(other).items() if k not in _MODULE_ATTRIBUTES})

    def __copy__(self) -> "CompiledModule":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledModule":
        """The copy has its own state and hooks. It shares the engines, which never change."""
        with torch.inference_mode(False):  # so that the copy can be called outside that mode too
            state = copy.deepcopy(self.convention.state, memo)
        twin = _with_state(self, state)
        twin.hold(self._others)
        memo[id(self)] = twin
        for name in vars(self).keys() - (vars(twin).keys() - _MODULE_ATTRIBUTES):
            vars(twin)[name] = copy.deepcopy(vars(self)[name], memo)
        return twin

    def __getstate__(self) -> Any:
        raise StorageError("a compiled module cannot be pickled; use refcompiler.save and load")

    def _warn_of_gradients(self, inputs: Sequence[Any]) -> None:
        if self._has_warned:
            return
        culprit = self.trained_weight and f"weight {self.trained_weight!r}"
        for spec, x in zip(self.convention.signature.specs, inputs, strict=False):
            if getattr(x, "requires_grad", False):
                culprit = f"input {spec.name!r}"
                break
        if culprit:
            self._has_warned = True
            warn(
                f"{culprit} requires a gradient, but a compiled module computes "
                "none: its outputs are detached. Call it under torch.no_grad()"
            )

    @contextlib.contextmanager
    def keeping_state(self) -> Iterator[None]:
        """Undo what the block's calls do to the buffers. Other threads' calls wait meanwhile."""
        with self.write_lock or contextlib.nullcontext():
            before = [buffer.clone() for buffer in self.convention.state]
            try:
                yield
            finally:
                self.set_state(before)

    def set_state(self, values: Sequence[torch.Tensor]) -> None:
        """Overwrite the buffers that the model mutates."""
        for buffer, value in zip(self.convention.state, values, strict=True):
            buffer.copy_(value)

    def overlap(self, inputs: Sequence[Any], weights: Sequence[Any] = ()) -> tuple[int, int] | None:
        """The positions of a mutated input and a tensor sharing its memory, if there are any."""
        mutated, tensors = self.convention.mutated, [*inputs, *weights]
        written = set(map(torch_compat.storage_address, map(inputs.__getitem__, mutated)))
        read = [*map(inputs.__getitem__, self._only_read), *weights]
        if len(written) == len(mutated) and written.isdisjoint(
            map(torch_compat.storage_address, read)
        ):
            return None
        sharing = collections.defaultdict(list)
        for index in [*mutated, *self._only_read, *range(len(inputs), len(tensors))]:
            sharing[torch_compat.storage_address(tensors[index])].append(index)
        for index in mutated:
            for other in sharing[torch_compat.storage_address(tensors[index])]:
                if index != other and memory.overlap(tensors[index], tensors[other]):
                    return index, other
        return None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Reject a `to`, `cuda` or `half` that changes a dtype or the device: engines are fixed."""
        dtypes = [spec.dtype for spec in self.convention.signature.specs if spec.dtype is not None]
        for probe in (torch.empty(0, dtype=dtype, device=self.device) for dtype in dtypes):
            if ((moved := fn(probe)).dtype, moved.device) != (probe.dtype, probe.device):
                raise OptionError(
                    f"a compiled module cannot be converted to {moved.dtype} on {moved.device}; "
                    "convert the model, then compile it"
                )
        return self

    def extra_repr(self) -> str:
        return f"executor={self.executor}, device={self.device}"


def _with_state(
    like: CompiledModule, state: list[torch.Tensor], shown: bool = True
) -> CompiledModule:
    parts = like.body, like.summary, like.precisions, like.settings
    return CompiledModule(dataclasses.replace(like.convention, state=state), *parts, shown)


def _addresses(values: Sequence[Any]) -> list[int]:
    return [torch_compat.storage_address(x) for x in values if torch.is_tensor(x) and x.numel()]

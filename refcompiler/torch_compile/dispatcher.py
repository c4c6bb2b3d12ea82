"""Finds or builds the compiled module for one call of a Dynamo graph.

Dynamo passes weights as arguments and shares a graph between all instances of a class, so engines
are keyed by each weight's identity, and checked for changes on each call. A "frozen"
argument is built into the engines as a constant; a "live" one is passed on each call.
"""

import collections
import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch

from refcompiler import torch_compat
from refcompiler.calibration.batches import Data
from refcompiler.errors import (
    InputError,
    OptionError,
    OutOfMemoryError,
    RefCompilerError,
    boundary,
    warn,
)
from refcompiler.export.tracing import choose_device
from refcompiler.ir.program import Program
from refcompiler.lowering.functionalization import shared_constants
from refcompiler.options.settings import Settings
from refcompiler.runtime.module import CompiledModule
from refcompiler.torch_compile import calibration_replay, call_site
from refcompiler.torch_compile.dynamo_graph import POSITION, DynamoGraph
from refcompiler.torch_compile.weight_guard import WeightGuard
from refcompiler.tuning import search

# A weight is unfrozen once it has changed this many times, each within two calls of a build.
_MAX_INVALIDATIONS = 3
# Python floats stop being frozen once they have taken this many sets of values.
_MAX_FLOAT_VALUES = 8
_MAX_SHAPE_RANGES = 8

Selection = tuple[CompiledModule, list[Any], Hashable]


@dataclasses.dataclass
class _Entry:
    """What has been compiled for one set of weights: a module for each range of shapes."""

    guard: WeightGuard
    # Each weight's id, and its storage. A weak reference to the tensor would stop `swap_tensors`.
    owners: list[tuple[int, weakref.ref[torch.UntypedStorage]]]
    modules: collections.deque[CompiledModule]
    calls: int = 0


class Dispatcher:
    """Runs one Dynamo graph, compiling it anew for each set of weights and range of shapes."""

    def __init__(
        self, graph: DynamoGraph, settings: Settings, loader: Iterable[Any] | None
    ) -> None:
        self._graph, self._settings, self._loader = graph, settings, loader
        self._lock = threading.RLock()
        self._invalidations: collections.Counter[int] = collections.Counter()
        self._has_failed = False  # then it is not compiled again
        # For `_start_early`: the last module, its inputs' positions, and one weight's position and
        # id.
        self._last: tuple[weakref.ref[CompiledModule], list[int], int, int] | None = None
        self._freeze(graph.weights if settings.freeze_weights else [], graph.floats)

    def run(self, args: Sequence[Any]) -> tuple[CompiledModule, Sequence[Any]] | None:
        """The module for a call, and its outputs; None if PyTorch must run the call."""
        if (hook := calibration_replay.capture_hook.get()) is not None:
            hook(self, args)
            return None
        if torch_compat.is_transforming():
            warn("a graph runs in PyTorch instead: it is under vmap, grad or forward-mode AD")
            return None
        try:
            return self._run(args)
        except (OptionError, OutOfMemoryError):
            raise
        except RefCompilerError as error:  # nothing has been written yet
            settings = self._settings
            if settings.pass_through_build_failures or settings.require_full_compilation:
                raise
            warn(f"a graph runs in PyTorch instead: {error}")
            self._has_failed = True
            return None

    def _run(self, args: Sequence[Any]) -> tuple[CompiledModule, Sequence[Any]] | None:
        guess, results = self._start_early(args)
        if (selected := self._select(args)) is None:
            return None
        module, inputs, key = selected
        if module is guess:
            return module, module.runner.write_back(inputs, results)
        if module.can_start_early and self._weights:
            self._last = (
                weakref.ref(module),
                self._live,
                self._weights[0],
                id(args[self._weights[0]]),
            )
        return module, module.run(inputs, key)

    def _start_early(self, args: Sequence[Any]) -> tuple[CompiledModule | None, Sequence[Any]]:
        """Speculatively run the last module, so that the GPU works while the weight guard runs."""
        if self._last is not None:
            reference, live, position, identity = self._last
            if id(args[position]) == identity and (module := reference()) is not None:
                inputs = [args[index] for index in live]
                with contextlib.suppress(InputError):
                    return module, module.compute(inputs, module.check(inputs))
        return None, ()

    def _select(self, args: Sequence[Any], may_compile: bool = False) -> Selection | None:
        """Find or compile the module for a call. Returns it with its inputs and their shape key."""
        with self._lock:
            if self._has_failed and not any(x.modules for x in self._entries.values()):
                return None
            entry = self._entry(args)
            entry.calls += not may_compile
            inputs = [args[index] for index in self._live]
            for module in entry.modules:
                with contextlib.suppress(InputError):
                    key = module.check(inputs)
                    overlaps = module.convention.mutated and module.overlap(
                        inputs, [args[i] for i in self._weights]
                    )
                    return None if overlaps else (module, inputs, key)
            if self._has_failed:
                return None
            if may_compile:
                with boundary("compiling"):
                    self._compile(args, entry)
                return self._select(args)
        # Tracing uses PyTorch's global state, so Dynamo must not compile on another thread
        # meanwhile. Its lock is always taken before ours.
        with torch_compat.compile_lock:
            return self._select(args, may_compile=True)

    def _compile(self, args: Sequence[Any], entry: _Entry) -> None:
        """Add a module to the entry, unless some weights have to be unfrozen first."""
        program = self._capture(args)
        # A weight that the model mutates or returns cannot be frozen, since that copies it.
        shared = [node.meta.get(POSITION) for node in shared_constants(program)]
        if any(position in self._weights for position in shared):
            self._unfreeze(shared)
            return
        program.signature.check([args[index] for index in self._live])
        data = self._calibration_data(program, args)
        entry.modules.appendleft(search.compile_program(program, self._settings, data))
        entry.calls -= 1

    def snapshot(self, args: Sequence[Any]) -> list[Any]:
        """A call's arguments, with copies of the tensors that are not frozen."""
        live = set(self._live)
        return [
            x.detach().clone() if i in live and torch.is_tensor(x) else x
            for i, x in enumerate(args)
        ]

    def _calibration_data(self, program: Program, args: Sequence[Any]) -> Data:
        site, examples = call_site.current(), program.examples
        assert examples is not None
        if self._loader is None or site.compiled is None:
            return lambda: [examples]
        replay = calibration_replay.CalibrationReplay(site, self._loader, program.device)

        def data() -> Iterator[Sequence[Any]]:
            reached = False
            for captured in replay.arguments_of(self):
                if all(captured[index] is args[index] for index in self._weights):
                    with contextlib.suppress(InputError):
                        inputs = [captured[index] for index in self._live]
                        program.signature.check(inputs)
                        reached = True
                        yield inputs
            if not reached:
                warn(
                    "no calibration batch reaches one of the model's graphs at its present shapes, "
                    "so it is calibrated on the tensors of this call"
                )
                yield examples

        return data

    def _capture(self, args: Sequence[Any]) -> Program:
        device, settings = choose_device([], args), self._settings
        if settings.device not in (None, device) and any(
            torch.is_tensor(x) and x.dim() for x in args
        ):
            raise OptionError(
                f"device is {settings.device}, but the call's tensors are on {device}; "
                "torch.compile runs a model where it is"
            )
        return self._graph.capture(args, [*self._weights, *self._floats], settings.device or device)

    def _freeze(self, weights: list[int], floats: list[int]) -> None:
        self._weights, self._floats = weights, floats
        frozen = {*weights, *floats}
        self._live = [index for index in range(len(self._graph.inputs)) if index not in frozen]
        self._entries: dict[tuple[Any, ...], _Entry] = {}
        self._newest: _Entry | None = None
        self._last = None

    def _unfreeze(self, positions: Sequence[int | None], because: str = "") -> None:
        if because:
            names = [node.name for i, node in enumerate(self._graph.inputs) if i in positions]
            listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
            warn(f"weights that {because} are passed to the engine, which is slower: {listed}")
        self._freeze([index for index in self._weights if index not in positions], self._floats)

    def _entry(self, args: Sequence[Any]) -> _Entry:
        """The entry for a call's frozen arguments. Any that keep changing are unfrozen first."""
        weights = [args[index] for index in self._weights]
        identity = (*map(id, weights), *[repr(args[index].item()) for index in self._floats])
        if (entry := self._entries.get(identity)) is not None:
            changed = entry.guard.changed(weights)
            if not changed:
                return entry
            self._invalidations.update(self._weights[i] for i in changed if entry.calls <= 2)
            entry.modules.clear()
        else:
            self._invalidations.update(self._replaced(args))
        if unstable := [
            index for index in self._weights if self._invalidations[index] >= _MAX_INVALIDATIONS
        ]:
            self._unfreeze(unstable, "keep changing")
            return self._entry(args)
        if len({known[len(weights) :] for known in list(self._entries)}) >= _MAX_FLOAT_VALUES:
            self._freeze(self._weights, [])
            return self._entry(args)
        entries = self._entries

        def forget(_: Any) -> None:
            # Drop the entry when one of its weights is freed.
            if (gone := entries.pop(identity, None)) is not None:
                gone.modules.clear()

        owners = [(id(weight), weakref.ref(weight.untyped_storage(), forget)) for weight in weights]
        guard = WeightGuard(weights)
        self._newest = _Entry(guard, owners, collections.deque(maxlen=_MAX_SHAPE_RANGES))
        entries[identity] = self._newest
        return self._newest

    def _replaced(self, args: Sequence[Any]) -> list[int]:
        """The weights that were given new memory within two calls of the last compilation."""
        if self._newest is None or self._newest.calls > 2:
            return []
        owners = list(zip(self._weights, self._newest.owners, strict=True))
        others = [args[index] for index, (known, _) in owners if known != id(args[index])]
        if any(isinstance(weight, torch.nn.Parameter) for weight in others):
            return []  # other parameters: this is another instance of the model
        return [index for index, (_, storage) in owners if storage() is None]

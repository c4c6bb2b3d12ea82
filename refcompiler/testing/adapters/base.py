"""The adapter interface: which features a backend claims to support, and how to compile with it."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import nn

from refcompiler.errors import OptionError
from refcompiler.testing import requirements
from refcompiler.testing.cases import Random

EXPORT, TORCH_COMPILE = "export", "torch_compile"


@dataclasses.dataclass(frozen=True)
class Request:
    """A model to compile, with example arguments and compile options."""

    door: str  # the frontend to compile through: EXPORT or TORCH_COMPILE
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The spec that each pytree leaf of (args, kwargs) was drawn from.
    specs: Sequence[Any] = ()
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    training: bool = False  # gradients will be asked for, of the arguments and the parameters

    def dynamic_specs(self) -> dict[int, Random]:
        """The specs that have a dynamic dimension, keyed by their index in `specs`."""
        specs = enumerate(self.specs)
        return {
            index: spec for index, spec in specs if isinstance(spec, Random) and spec.is_dynamic
        }


@dataclasses.dataclass(frozen=True)
class Placement:
    """Which ops the backend ran and which it left to PyTorch, over all the calls so far.

    A field is None if the adapter cannot observe it.
    """

    graphs: int | None = None  # how many graphs the backend compiled
    segments: Sequence[Collection[str]] | None = None  # the ops of each accelerated segment
    fallbacks: Mapping[str, str] | None = None  # each op left to PyTorch, and why


@dataclasses.dataclass(frozen=True)
class Compiled:
    """A compiled model, and a function that returns its current `Placement`."""

    run: Callable[..., Any]
    placement: Callable[[], Placement] = Placement


# The compile options that an adapter accepts by setting `forced_fallback` or `autocast`.
_FORCED_FALLBACK = ("torch_executed_ops", "min_block_size", "use_fast_partitioner")
_AUTOCAST = ("enable_autocast", "autocast_low_precision_type")


class Adapter:
    """Wraps a backend and declares its features. A case that needs any other is skipped."""

    name: str
    doors: Sequence[str] = (TORCH_COMPILE,)  # the frontends that the backend supports
    devices: Collection[str] = ("cpu", "cuda")
    dtypes: Collection[torch.dtype] | None = None  # None: all
    # The profiles of docs/specification.md that it claims. None: those that the flags below imply.
    profiles: Collection[str] | None = None
    # Whether eager runs on the CPU to give the references. None: only for devices other than CUDA.
    cpu_references: bool | None = None
    dynamic_shapes = True
    training = False  # it computes gradients, so the training cases run without `--training`
    reports_segments = False  # it fills in `Placement.segments` and `Placement.fallbacks`
    forced_fallback = False  # it keeps the ops of `torch_executed_ops` in PyTorch
    autocast = False  # it honours `enable_autocast`
    options: Collection[str] = ()  # any other compile options that a case may set
    registered_name: str | None = None  # for `torch.compile(backend=...)`
    # The pip distribution whose entry point makes `registered_name` work with no import.
    distribution: str | None = None
    # Declaring these loosens the allowed error on graphs that have a matmul or convolution.
    tf32 = False
    half_accumulation = False
    # Each call overwrites the previous call's outputs. A backend that declares this fails only the
    # one case that tests for it, instead of every case.
    reuses_outputs = False
    backend_options: Mapping[str, Any] = MappingProxyType({})

    def configure(self, options: Mapping[str, Any]) -> None:
        """Accept the `--backend-option` values, or raise. Not called if there are none."""
        raise OptionError(f"{self.name} takes no options, but got {', '.join(options)}")

    def claimed_profiles(self) -> list[str]:
        """The profiles that the backend is tested and scored in. Core is always one."""
        implied = {
            requirements.DYNAMIC_SHAPES: self.dynamic_shapes,
            requirements.TRAINING: self.training,
            requirements.TORCH_TENSORRT: self.forced_fallback or self.autocast or self.options,
            requirements.TORCH_COMPILE: TORCH_COMPILE in self.doors,
        }
        if self.profiles is None:
            return [name for name in requirements.PROFILES if implied.get(name, True)]
        if unknown := set(self.profiles).difference(requirements.PROFILES):
            known = ", ".join(requirements.PROFILES)
            raise OptionError(f"there is no profile {min(unknown)!r}; choose from {known}")
        claimed = {requirements.CORE, *self.profiles, *[requirements.TRAINING] * self.training}
        return [name for name in requirements.PROFILES if name in claimed]

    def honours(self, option: str) -> bool:
        """Whether a case may set this compile option."""
        return (
            option in self.options
            or (self.forced_fallback and option in _FORCED_FALLBACK)
            or (self.autocast and option in _AUTOCAST)
        )

    def executor(self, device: torch.device) -> str:
        """The name of what computes the results on this device, such as "tensorrt" or "simulator".

        Reports show it, and expectations can be qualified by it.
        """
        return self.name

    def emulates(self, device: torch.device) -> bool:
        """Whether PyTorch's kernels stand in for the backend's, so that acceleration is unknown."""
        return False

    def versions(self, device: torch.device) -> dict[str, str]:
        """The versions of the backend and its dependencies. Expectations can test `version`."""
        return {"version": torch.__version__}

    def script(self, door: str, options: Mapping[str, Any]) -> str:
        """Source for reproducer scripts: a function body that compiles `model` for `args`.

        The body returns the compiled model. With the export frontend, `model` is an
        `ExportedProgram`. If this is not overridden, a reproducer has to import the adapter.
        """
        raise NotImplementedError

    def compile(self, request: Request) -> Compiled:
        raise NotImplementedError


class Eager(Adapter):
    """PyTorch itself. It must pass every case that it does not skip, or the suite is at fault."""

    name = "eager"
    training = True

    def compile(self, request: Request) -> Compiled:
        return Compiled(request.module)

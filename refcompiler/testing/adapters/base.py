"""The interface of an adapter: what a backend claims, and how to compile with it."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import nn

from refcompiler.errors import OptionError
from refcompiler.testing.cases import Random

EXPORT, TORCH_COMPILE = "export", "torch_compile"


@dataclasses.dataclass(frozen=True)
class Request:
    door: str  # the frontend to compile through: EXPORT or TORCH_COMPILE
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    specs: Sequence[Any] = ()  # what each leaf of (args, kwargs) was drawn from
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def dynamic_specs(self) -> dict[int, Random]:
        """By position among the leaves."""
        specs = enumerate(self.specs)
        return {
            index: spec for index, spec in specs if isinstance(spec, Random) and spec.is_dynamic
        }


@dataclasses.dataclass(frozen=True)
class Placement:
    """What a backend did with a model, over all the calls so far. None where it cannot be seen."""

    graphs: int | None = None  # how many it compiled
    segments: Sequence[Collection[str]] | None = None  # the ops of each accelerated segment
    fallbacks: Mapping[str, str] | None = None  # each op left to PyTorch, and why


@dataclasses.dataclass(frozen=True)
class Compiled:
    run: Callable[..., Any]
    placement: Callable[[], Placement] = Placement


# The options of cases that `forced_fallback` and `autocast` stand for.
_FORCED_FALLBACK = ("torch_executed_ops", "min_block_size", "use_fast_partitioner")
_AUTOCAST = ("enable_autocast", "autocast_low_precision_type")


class Adapter:
    """A backend, and what it claims. A case that needs something unclaimed is skipped."""

    name: str
    doors: Sequence[str] = (TORCH_COMPILE,)  # the frontends that it has
    devices: Collection[str] = ("cpu", "cuda")
    dtypes: Collection[torch.dtype] | None = None  # None: all
    dynamic_shapes = True
    reports_segments = False  # it fills in `Placement.segments` and `Placement.fallbacks`
    forced_fallback = False  # it keeps the ops of `torch_executed_ops` in PyTorch
    autocast = False  # it honours `enable_autocast`
    options: Collection[str] = ()  # any other options of cases that it honours
    registered_name: str | None = None  # for `torch.compile(backend=...)`
    distribution: str | None = None  # once this is installed, the name works with no import
    # Declaring these widens the oracle's bounds on graphs that have a product or convolution.
    tf32 = False
    half_accumulation = False
    # A call overwrites the last one's outputs. Declared, that fails one case instead of all.
    reuses_outputs = False
    backend_options: Mapping[str, Any] = MappingProxyType({})

    def configure(self, options: Mapping[str, Any]) -> None:
        """Take the options of `--backend-option`, or raise. It is not called if there are none."""
        raise OptionError(f"{self.name} takes no options, but got {', '.join(options)}")

    def honours(self, option: str) -> bool:
        """Whether a case may set this compile option."""
        return (
            option in self.options
            or (self.forced_fallback and option in _FORCED_FALLBACK)
            or (self.autocast and option in _AUTOCAST)
        )

    def executor(self, device: torch.device) -> str:
        """What computes the results."""
        return self.name

    def versions(self, device: torch.device) -> dict[str, str]:
        """Of the backend and what it rests on; `version` is the one that expectations name."""
        return {"version": torch.__version__}

    def script(self, door: str, options: Mapping[str, Any]) -> str:
        """For reproducers: the body of a function of `model` and `args` that returns it compiled.

        Through the export door, `model` is an `ExportedProgram`. Without this, a reproducer has to
        import the adapter.
        """
        raise NotImplementedError

    def compile(self, request: Request) -> Compiled:
        raise NotImplementedError


class Eager(Adapter):
    """PyTorch itself. It must pass every case that it does not skip, or the suite is at fault."""

    name = "eager"

    def compile(self, request: Request) -> Compiled:
        return Compiled(request.module)

"""How the suites reach a backend: what it claims, and how to compile with it."""

import dataclasses
import functools
import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from refcompiler.errors import OptionError, first_line
from refcompiler.testing.cases import Dynamic, Guarded, Random

EXPORT, TORCH_COMPILE = "export", "torch_compile"


@dataclasses.dataclass(frozen=True)
class Request:
    door: str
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


class Adapter:
    """A case that needs something unclaimed is skipped."""

    name: str
    doors: Sequence[str] = (TORCH_COMPILE,)
    devices: Collection[str] = ("cpu", "cuda")
    dtypes: Collection[torch.dtype] | None = None  # None: all
    dynamic_shapes = True
    reports_segments = False
    options: Collection[str] = ()  # those of a case's options that it honours
    registered_name: str | None = None  # for `torch.compile(backend=...)`
    distribution: str | None = None  # once this is installed, the name works with no import
    # Declaring these widens the oracle's bounds on graphs that have a product or convolution.
    tf32 = False
    half_accumulation = False

    def executor(self, device: torch.device) -> str:
        """What computes the results."""
        return self.name

    def versions(self, device: torch.device) -> dict[str, str]:
        """Of the backend and what it rests on; `version` is the one that expectations name."""
        return {"version": torch.__version__}

    def compile(self, request: Request) -> Compiled:
        raise NotImplementedError


class Eager(Adapter):
    """PyTorch itself. It must pass every case that it does not skip, or the suite is at fault."""

    name = "eager"

    def compile(self, request: Request) -> Compiled:
        return Compiled(request.module)


class DynamoBackend(Adapter):
    """Any `torch.compile` backend."""

    def __init__(self, name: str, backend: Callable[..., Any]) -> None:
        self.name, self._backend = name, backend

    def compile(self, request: Request) -> Compiled:
        graphs: list[None] = []

        def counting(gm: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
            graphs.append(None)
            return self._backend(gm, example_inputs)

        compiled = torch.compile(request.module, backend=counting)
        return Compiled(marking_dynamic(compiled, request), lambda: Placement(len(graphs)))


def marking_dynamic(compiled: Callable[..., Any], request: Request) -> Callable[..., Any]:
    """Tell Dynamo the ranges of a request's dynamic dimensions on each call."""
    specs = request.dynamic_specs()

    @functools.wraps(compiled, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        for index, spec in specs.items():
            for dim, size in enumerate(spec.shape):
                # Dynamo always compiles a size of 1 apart.
                if isinstance(size, Guarded):
                    torch._dynamo.maybe_mark_dynamic(leaves[index], dim)
                elif isinstance(size, Dynamic) and leaves[index].shape[dim] > 1:
                    torch._dynamo.mark_dynamic(
                        leaves[index], dim, min=max(size.min, 2), max=size.max
                    )
        return compiled(*args, **kwargs)

    return run if specs else compiled


_BUILT_IN = {
    "eager": "refcompiler.testing.adapters:Eager",
    "refcompiler": "refcompiler.testing.own_adapter:RefCompiler",
}


def load(name: str) -> Adapter:
    """An adapter's name, a registered `torch.compile` backend's, or `module:attribute`."""
    path = _BUILT_IN.get(name, name)
    if ":" not in path:
        registered = torch._dynamo.list_backends(exclude_tags=())
        if name not in registered:
            known = ", ".join(sorted({*_BUILT_IN, *registered}))
            raise OptionError(
                f"unknown backend {name!r}; give module:attribute, or one of: {known}"
            )
        return DynamoBackend(name, torch._dynamo.lookup_backend(name))
    try:
        found = pkgutil.resolve_name(path)
    except Exception as error:
        raise OptionError(f"cannot load the backend {name!r}: {first_line(error)}") from error
    if isinstance(found, type) and issubclass(found, Adapter):
        found = found()
    if isinstance(found, Adapter):
        return found
    if not callable(found):
        raise OptionError(
            f"the backend {name!r} is a {type(found).__name__}, which is not callable"
        )
    return DynamoBackend(name, found)

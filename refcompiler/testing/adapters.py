"""How the suites reach a backend: what it claims, and how to compile with it."""

import dataclasses
import functools
import importlib.metadata
import inspect
import pkgutil
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from refcompiler.errors import OptionError, RefCompilerError, first_line
from refcompiler.testing.cases import Dynamic, Guarded, Random
from refcompiler.testing.literals import literal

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


# The options of cases that `forced_fallback` and `autocast` stand for.
_FORCED_FALLBACK = ("torch_executed_ops", "min_block_size", "use_fast_partitioner")
_AUTOCAST = ("enable_autocast", "autocast_low_precision_type")


class Adapter:
    """A backend, and what it claims. A case that needs something unclaimed is skipped."""

    name: str
    doors: Sequence[str] = (TORCH_COMPILE,)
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


class DynamoBackend(Adapter):
    """Any `torch.compile` backend. A subclass may claim more, or override `compile_graph`."""

    reports_fallbacks = False  # `compile_graph` notes them, or there can be none

    def __init__(self, name: str, backend: Callable[..., Any]) -> None:
        self.name, self._backend = name, backend

    def configure(self, options: Mapping[str, Any]) -> None:
        try:
            inspect.signature(self._backend).bind(None, None, options=options)
        except TypeError:
            raise OptionError(
                f"{self.name} has no `options` parameter, and so cannot take {', '.join(options)}"
            ) from None
        self.backend_options = options

    def versions(self, device: torch.device) -> dict[str, str]:
        package = sys.modules.get(getattr(self._backend, "__module__", "").partition(".")[0])
        return {"version": str(getattr(package, "__version__", "0"))}

    def script(self, door: str, options: Mapping[str, Any]) -> str:
        name = self.registered_name or self.name
        given = f", options={literal(self.backend_options)}" if self.backend_options else ""
        if ":" in name and type(self) is DynamoBackend:
            backend = f"pkgutil.resolve_name({name!r})"
            return f"import pkgutil\n\nreturn torch.compile(model, backend={backend}{given})"
        if name not in torch._dynamo.list_backends(exclude_tags=()):
            raise NotImplementedError
        return f"return torch.compile(model, backend={name!r}{given})"

    def compile_graph(
        self, gm: torch.fx.GraphModule, example_inputs: Sequence[Any], fallbacks: dict[str, str]
    ) -> Callable[..., Any]:
        """Compile one of Dynamo's graphs. Each op left to PyTorch goes in `fallbacks`, with why."""
        given = {"options": dict(self.backend_options)} if self.backend_options else {}
        return self._backend(gm, example_inputs, **given)

    def compile(self, request: Request) -> Compiled:
        graphs: list[None] = []
        fallbacks: dict[str, str] = {}

        def counting(gm: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
            graphs.append(None)
            return self.compile_graph(gm, example_inputs, fallbacks)

        def placement() -> Placement:
            return Placement(len(graphs), None, fallbacks if self.reports_fallbacks else None)

        compiled = torch.compile(request.module, backend=counting)
        return Compiled(marking_dynamic(compiled, request), placement)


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

    run.unmarked = compiled  # type: ignore[attr-defined]
    return run if specs else compiled


ENTRY_POINTS = "refcompiler.adapters"
_EXTRAS = {
    "inductor": "inductor:Inductor",
    "iree": "iree:Iree",
    "onnxruntime": "onnxruntime:OnnxRuntime",
    "openvino": "openvino:OpenVino",
    "torch_tensorrt": "torch_tensorrt:TorchTensorRT",
}
_BUILT_IN = {
    "eager": "refcompiler.testing.adapters:Eager",
    "refcompiler": "refcompiler.testing.own_adapter:RefCompiler",
    **{name: f"refcompiler.testing.backends.{path}" for name, path in _EXTRAS.items()},
}


def load(name: str, options: Mapping[str, Any] | None = None) -> Adapter:
    """An adapter's name, a registered `torch.compile` backend's, or `module:attribute`."""
    try:
        adapter = _as_adapter(name, _find(name))
        if options:
            adapter.configure(options)
    except RefCompilerError:
        raise
    except Exception as error:
        is_missing = name in _EXTRAS and isinstance(error, ImportError)
        extra = name.replace("_", "-")
        cure = f"; install the extra: pip install 'refcompiler[{extra}]'" * is_missing
        raise OptionError(f"cannot load the backend {name!r}: {first_line(error)}{cure}") from error
    return adapter


def _find(name: str) -> Any:
    if ":" in name or name in _BUILT_IN:
        return pkgutil.resolve_name(_BUILT_IN.get(name, name))
    installed = importlib.metadata.entry_points(group=ENTRY_POINTS)
    if name in installed.names:
        return installed[name].load()
    registered = torch._dynamo.list_backends(exclude_tags=())
    if name not in registered:
        known = ", ".join(sorted({*_BUILT_IN, *installed.names, *registered}))
        raise OptionError(f"unknown backend {name!r}; give module:attribute, or one of: {known}")
    return torch._dynamo.lookup_backend(name)


def _as_adapter(name: str, found: Any) -> Adapter:
    if isinstance(found, type) and issubclass(found, Adapter):
        found = found()
    if isinstance(found, Adapter):
        found.name = getattr(found, "name", name)
        return found
    if not callable(found):
        raise OptionError(
            f"the backend {name!r} is a {type(found).__name__}, which is not callable"
        )
    return DynamoBackend(name, found)

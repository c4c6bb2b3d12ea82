"""The adapter for any `torch.compile` backend."""

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from refcompiler import torch_compat
from refcompiler.errors import OptionError
from refcompiler.testing import progress
from refcompiler.testing.adapters.base import Adapter, Compiled, Placement, Request
from refcompiler.testing.adapters.literals import literal
from refcompiler.testing.cases import Dynamic, Guarded
from refcompiler.torch_compat import pytree


class DynamoBackend(Adapter):
    """Any `torch.compile` backend. A subclass may claim more, or override `compile_graph`."""

    # True if `compile_graph` records the ops left to PyTorch, or the backend never leaves any.
    reports_fallbacks = False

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
        if name not in torch.compiler.list_backends(exclude_tags=()):
            raise NotImplementedError
        return f"return torch.compile(model, backend={name!r}{given})"

    def compile_graph(
        self, gm: torch.fx.GraphModule, example_inputs: Sequence[Any], fallbacks: dict[str, str]
    ) -> Callable[..., Any]:
        """Compile one Dynamo graph. Add each op left to PyTorch to `fallbacks`, with the reason."""
        given = {"options": dict(self.backend_options)} if self.backend_options else {}
        return self._backend(gm, example_inputs, **given)

    def segments_of(
        self, gm: torch.fx.GraphModule, compiled: Callable[..., Any]
    ) -> Sequence[Collection[str]]:
        """The op names in each segment of what `compile_graph` returned; by default, one."""
        calls = [node.target for node in gm.graph.nodes if node.op.startswith("call_")]
        return [{getattr(target, "__name__", str(target)) for target in calls}]

    def compile(self, request: Request) -> Compiled:
        graphs: list[None] = []
        fallbacks: dict[str, str] = {}
        segments: list[Collection[str]] = []

        def counting(gm: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
            graphs.append(None)
            with progress.stage("compile"):
                run = self.compile_graph(gm, example_inputs, fallbacks)
            segments.extend(self.segments_of(gm, run) if self.reports_segments else ())
            return run

        def placement() -> Placement:
            if self.reports_segments:
                return Placement(len(graphs), segments, fallbacks)
            return Placement(len(graphs), None, fallbacks if self.reports_fallbacks else None)

        compiled = torch.compile(request.module, backend=counting)
        return Compiled(marking_dynamic(compiled, request), placement)


def marking_dynamic(compiled: Callable[..., Any], request: Request) -> Callable[..., Any]:
    """Wrap `compiled` so that each call marks the request's dynamic dimensions for Dynamo."""
    specs = request.dynamic_specs()

    @functools.wraps(compiled, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        for index, spec in specs.items():
            for dim, size in enumerate(spec.shape):
                # Dynamo always specializes on a size of 1, so a marked range starts at 2 or more.
                if isinstance(size, Guarded):
                    torch_compat.maybe_mark_dynamic(leaves[index], dim)
                elif isinstance(size, Dynamic) and leaves[index].shape[dim] > 1:
                    torch_compat.mark_dynamic(
                        leaves[index], dim, min=max(size.min, 2), max=size.max
                    )
        return compiled(*args, **kwargs)

    run.unmarked = compiled  # type: ignore[attr-defined]
    return run if specs else compiled

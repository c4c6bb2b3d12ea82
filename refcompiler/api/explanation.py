"""`explain`: what runs where, and why."""

from typing import Any

from refcompiler.errors import OptionError
from refcompiler.runtime.module import CompiledModule
from refcompiler.torch_compile.backend import graphs_run_by


def explain(compiled: Any) -> str:
    """A compiled module's executor, segments, fallbacks and precisions, with the reasons."""
    graphs = graphs_run_by(compiled)
    if graphs is None:
        raise OptionError(
            f"explain takes what refcompiler.compile returns, not {type(compiled).__name__}; "
            "for torch.compile, use refcompiler.compile(model, ir='torch_compile')"
        )
    if not graphs:
        return "No graph has run yet: ir='torch_compile' compiles on the first call."
    if len(graphs) == 1:
        return _report(graphs[0])
    kind = "Variant" if isinstance(compiled, CompiledModule) else "Graph"
    return "\n\n".join(
        f"{kind} {number} of {len(graphs)}\n{_report(graph)}"
        for number, graph in enumerate(graphs, start=1)
    )


def _report(module: CompiledModule) -> str:
    dry = " (dry run: the segments are a plan)" if module.settings.dryrun else ""
    parts = (
        f"Executor: {module.executor}, on {module.device}{dry}",
        module.summary,
        module.precisions,
    )
    return "\n".join(str(part) for part in parts if part)

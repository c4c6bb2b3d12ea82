"""Compiles a program with the choices that an earlier compilation made, and measures nothing."""

import dataclasses
from collections import Counter
from collections.abc import Callable

from refcompiler import pipeline
from refcompiler.autocast import planning
from refcompiler.autocast.rules import NodeFacts
from refcompiler.errors import OptionError
from refcompiler.ir.program import Program
from refcompiler.partitioning import partitioner
from refcompiler.runtime.engine import Engine
from refcompiler.runtime.module import CompiledModule
from refcompiler.runtime.segment import Segment
from refcompiler.storage import blueprint
from refcompiler.tuning import placement_rewrites


def compile_like(old: CompiledModule, program: Program) -> CompiledModule:
    """A module with the precisions, placement and layouts of `old`; or else an `OptionError`."""
    engines = [getattr(child, "engine", None) for child in old.children()]
    runtime_cache = next((x.runtime_cache for x in engines if isinstance(x, Engine)), None)
    settings = dataclasses.replace(old.settings, autocast_rules=(_as_before(old, program),))
    compilation = pipeline.Compilation(program, settings, None, runtime_cache)
    compilation.run(through=pipeline.insert_casts)
    _check("each node's precision", _precisions(old), _precisions(compilation))
    compilation.run(through=pipeline.hoist_sizes)
    moved = {op for op, _, reason in old.summary.fallbacks if reason == partitioner.MEASURED}
    if families := placement_rewrites.families_of(moved):
        with pipeline.plain_torch(program.device):
            compilation.graph = placement_rewrites.apply(
                compilation.graph, families, compilation.tracer, settings
            )
    new = compilation.run().module
    _check("what runs in PyTorch", _placement(old), _placement(new))
    _check("the segments and their outputs' layouts", _outputs(old), _outputs(new))
    new.settings, new.precisions = old.settings, old.precisions
    new.summary = dataclasses.replace(new.summary, notes=old.summary.notes)
    new.body.meta[blueprint.KEY] = old.body.meta.get(blueprint.KEY)
    return new


def _as_before(old: CompiledModule, program: Program) -> Callable[[NodeFacts], str | None]:
    """An autocast rule that keeps in float32 what calibration, rules and budgets kept there."""
    if (plan := old.body.meta.get(blueprint.KEY)) is None:
        rows = old.precisions.rows if old.precisions else []
        by_name = {row.name: row.reason for row in rows if row.reason != planning.LOWERED}
        return lambda node: by_name.get(node.name)
    steps = blueprint.Blueprint.of(program.graph).steps
    names = {was.name: now.name for was, now in zip(plan.steps, steps, strict=True)}
    reasons = {(names.get(name), op): reason for name, op, reason in plan.kept}
    return lambda node: reasons.get((node.name, str(node.op)))


def _precisions(holder: CompiledModule | pipeline.Compilation) -> list[str]:
    rows = holder.precisions.rows if holder.precisions else []
    return [f"{row.op} in {row.dtype}" for row in rows if row.op not in blueprint.INCIDENTAL_OPS]


def _placement(module: CompiledModule) -> list[str]:
    counts = Counter(
        op for op, _, _ in module.summary.fallbacks if op not in blueprint.INCIDENTAL_OPS
    )
    return [f"{count} x {op}" for op, count in sorted(counts.items())]


def _outputs(module: CompiledModule) -> list[str]:
    return [
        f"a {output.returned_dtype} from {name}, "
        + ("contiguous" if output.restore is None else f"permuted by {output.restore}")
        for name, child in module.named_children()
        if isinstance(child, Segment)
        for output in child.bindings.outputs
    ]


def _check(what: str, old: list[str], new: list[str]) -> None:
    for was, now in zip([*old, "nothing"], [*new, "nothing"], strict=False):
        if was != now:
            raise OptionError(
                f"refit must keep {what}, but this module gives {now} in place of {was}; "
                "compile it instead"
            )

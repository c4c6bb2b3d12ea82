"""Compiles a program with the choices that an earlier compilation made, and measures nothing."""

import dataclasses
from collections import Counter
from collections.abc import Mapping

from refcompiler import pipeline
from refcompiler.autocast import planning
from refcompiler.autocast.rules import Rule
from refcompiler.errors import OptionError
from refcompiler.ir import graphs
from refcompiler.ir.precision_report import PrecisionReport
from refcompiler.ir.program import Program
from refcompiler.partitioning import partitioner
from refcompiler.runtime.engine import Engine
from refcompiler.runtime.module import CompiledModule
from refcompiler.runtime.segment import Segment
from refcompiler.storage import blueprint, template
from refcompiler.storage.blueprint import Blueprint
from refcompiler.tuning import placement_rewrites


def compile_like(old: CompiledModule, program: Program) -> CompiledModule:
    """A module with the precisions, placement and layouts of `old`; or else an `OptionError`."""
    engines = [getattr(child, "engine", None) for child in old.children()]
    runtime_cache = next((x.runtime_cache for x in engines if isinstance(x, Engine)), None)
    plan = old.body.meta.get(blueprint.KEY)
    names = old_names(plan, program)
    settings = dataclasses.replace(old.settings, autocast_rules=(_as_before(old, plan, names),))
    compilation = pipeline.Compilation(program, settings, None, runtime_cache)
    compilation.run(through=pipeline.insert_casts)
    lowered = _lowered(compilation.precisions, names)
    _check("each node's precision", _lowered(old.precisions, {}), lowered)
    compilation.run(through=pipeline.hoist_sizes)
    moved = {op for op, _, reason in old.summary.fallbacks if reason == partitioner.MEASURED}
    positions = plan.placed if plan else None
    if moved:
        with pipeline.plain_torch(program.device):
            nodes = placement_rewrites.prepare(compilation)
            if positions is None:  # the first release moved every node of an op, and kept no list
                nodes = [node for node in nodes if graphs.op_name(node) in moved]
            else:
                nodes = [node for position, node in enumerate(nodes) if position in positions]
            placement_rewrites.apply(compilation, nodes)
    new = compilation.run().module
    _check("what a call needs and writes", _effects(old), _effects(new))
    if not moved or positions is not None:
        _check("each op's placement", _placement(old), _placement(new))
        _check("the segments and their outputs' layouts", _outputs(old), _outputs(new))
    new.settings, new.precisions = old.settings, old.precisions
    new.summary = dataclasses.replace(new.summary, notes=old.summary.notes)
    new.body.meta.update({key: old.body.meta.get(key) for key in (blueprint.KEY, template.KEY)})
    return new


def old_names(plan: Blueprint | None, program: Program) -> dict[str, str]:
    """What each node was called before. Strict and non-strict export name nodes differently."""
    if plan is None:
        return {}
    pairs = zip(Blueprint.of(program.graph).steps, plan.steps, strict=True)
    return {now.name: was.name for now, was in pairs}


def _as_before(old: CompiledModule, plan: Blueprint | None, names: Mapping[str, str]) -> Rule:
    """An autocast rule that keeps in float32 what calibration, rules and budgets kept there."""
    if plan is None:
        rows = old.precisions.rows if old.precisions else []
        by_name = {row.name: row.reason for row in rows if row.reason != planning.LOWERED}
        return lambda node: by_name.get(node.name)
    reasons = {(name, op): reason for name, op, reason in plan.kept}
    return lambda node: reasons.get((names.get(node.name, ""), str(node.op)))


def _lowered(report: PrecisionReport | None, names: Mapping[str, str]) -> list[str]:
    return [
        f"{names.get(row.name, row.name)} ({row.op}) in {row.dtype}"
        for row in (report.rows if report else [])
        if row.reason == planning.LOWERED and row.op not in blueprint.INCIDENTAL_OPS
    ]


def _placement(module: CompiledModule) -> list[str]:
    """The ops in PyTorch. Names without a namespace, such as `le`, never run anywhere else."""
    ops = [op for op, _, _ in module.summary.fallbacks if "." in op]
    return [f"{op} in PyTorch" for op in ops if op not in blueprint.INCIDENTAL_OPS]


def _effects(module: CompiledModule) -> list[str]:
    convention, specs = module.convention, module.convention.signature.specs
    return [
        *(f"a write to input {specs[index].name!r}" for index in convention.mutated),
        *(f"a write to a buffer of shape {list(x.shape)}" for x in convention.state),
        *(f"a need for fixed strides in input {spec.name!r}" for spec in specs if spec.strides),
    ]


def _outputs(module: CompiledModule) -> list[str]:
    """Contiguous outputs are not counted: another release may pass on other intermediate values."""
    kinds, permuted = set(), []
    for name, child in module.named_children():
        for output in child.bindings.outputs if isinstance(child, Segment) else ():
            kinds.add(f"a {output.returned_dtype} from {name}")
            if output.restore is not None:
                permuted.append(f"an output of {name} in the order {output.restore}")
    return [*sorted(kinds), *permuted]


def _check(what: str, old: list[str], new: list[str]) -> None:
    if found := difference(Counter(old), Counter(new)):
        raise OptionError(f"refit must keep {what}, but this module {found}; compile it instead")


def difference(old: Counter[str], new: Counter[str]) -> str:
    """In words, the first few things that only one of the two has; empty if they are equal."""
    return " and ".join(
        f"{verb} {', '.join(list(things)[:3]).replace('torch.', '')}"
        for verb, things in (("lacks", old - new), ("adds", new - old))
        if things
    )

"""Measured placement: moves to PyTorch each group of heavy ops that is faster there."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node

from refcompiler import pipeline
from refcompiler.errors import OptionError, first_line, warn
from refcompiler.ir import graphs
from refcompiler.ir.ops import aten
from refcompiler.runtime.module import CompiledModule
from refcompiler.tuning import op_times, placement_rewrites, timing

# To rule out noise, a group moves only for this fraction of its time, and the whole is kept only
# for the second.
_GROUP_MARGIN, _MARGIN = 0.95, 0.99


def search(
    planned: pipeline.Compilation,
    default: CompiledModule | None = None,
    is_accurate: Callable[[CompiledModule], bool] = lambda _: True,
) -> tuple[CompiledModule, list[int] | None]:
    """The faster of the default module and one other, if `is_accurate` accepts that.

    It comes with what `placement_rewrites.apply` was given. Its summary lists the times.
    """
    program, settings = planned.program, planned.settings
    if program.samples is None:
        raise OptionError("placement='measured' needs inputs to time: give tensors or Inputs")
    lowered = planned.run(through=pipeline.hoist_sizes)
    default = default or lowered.fork().run().module
    if why := _why_not_measurable(default):
        warn(f"placement='measured' has no effect, because {why}")
        return default, None
    inputs = list(program.samples())
    for index in default.convention.mutated:
        inputs[index] = inputs[index].clone()
    notes = ["Measured placement, in TensorRT and in PyTorch:"]
    best: tuple[CompiledModule, list[int] | None] = default, None

    def find(gelu: bool) -> tuple[CompiledModule | None, list[int]]:
        trial = lowered.fork()
        trial.settings = dataclasses.replace(settings, approximate_gelu=gelu)
        candidate, positions = _candidate(trial, default, inputs, notes)
        if candidate is None or is_accurate(candidate):
            return candidate, positions
        notes.append("  as a whole: over the error budget")
        return find(False) if gelu and placement_rewrites.fuses_gelu(trial.graph) else (None, [])

    try:
        with pipeline.plain_torch(program.device):
            found = find(settings.approximate_gelu or settings.autocast_tolerance is not None)
            if (candidate := found[0]) is not None:
                old, new = time_calls([default, candidate], inputs)
                best = (candidate, found[1]) if new < _MARGIN * old else best
                kept = "the moves are kept" if best[0] is candidate else "the default is kept"
                notes.append(f"  as a whole: {old * 1e3:.3f} ms and {new * 1e3:.3f} ms, so {kept}")
    except timing.BusyGpu as error:
        warn(f"placement='measured' has no effect, because {error}")
        notes.append(f"  not timed: {error}")
    except RuntimeError as error:  # such as a lack of memory; the default still stands
        notes.append(f"  failed with {first_line(error)}")
    best[0].summary = dataclasses.replace(best[0].summary, notes=tuple(notes))
    return best


def _candidate(
    trial: pipeline.Compilation, default: CompiledModule, inputs: Sequence[Any], notes: list[str]
) -> tuple[CompiledModule | None, list[int]]:
    settings = trial.settings
    nodes = placement_rewrites.prepare(trial)
    groups = time_groups(trial, nodes, default, inputs) if nodes else []
    moved = _faster_in_pytorch(groups)
    for group in groups:
        moves = group.nodes[0] in moved
        times = f"{group.in_engine * 1e6:.0f} us and {group.in_pytorch * 1e6:.0f} us"
        notes.append(f"  {len(group.nodes)} x {group.label}: {times}{' (moved)' * moves}")
    positions = [position for position, node in enumerate(nodes) if node in moved]
    if not placement_rewrites.apply(trial, [nodes[position] for position in positions]):
        return None, positions
    trial.settings = dataclasses.replace(settings, pass_through_build_failures=True)
    candidate = trial.run().module
    candidate.settings = settings
    return candidate, positions


def _faster_in_pytorch(groups: Sequence[op_times.Group]) -> set[Node]:
    """Attention and its projections draw each other along, since parting them costs kernels."""
    projections = {
        node: set(map(graphs.before_views, node.args[:3]))
        for group in groups
        for node in group.nodes
        if node.target is aten.scaled_dot_product_attention.default
    }

    def passes_if_left(node: Node, moved: set[Node]) -> int:
        if moved.isdisjoint(projections.get(node, ())):  # a projection would add its bias apart
            return any(x in moved and node in own for x, own in projections.items())
        # The engine would lay out the query, key and value, and prepare the mask in each layer.
        return 3 if graphs.arguments(node)["attn_mask"] is None else 6

    moved: set[Node] = set()
    for group in [*groups, *groups]:
        extra = group.alone[1] * sum(passes_if_left(node, moved) for node in group.nodes)
        if group.in_pytorch < _GROUP_MARGIN * (group.in_engine + extra):
            moved.update(group.nodes)
    return moved


def _why_not_measurable(module: CompiledModule) -> str | None:
    if module.executor == "simulator":
        return "the simulator's times say nothing about TensorRT's"
    return "no segment runs in TensorRT" if module.executor == "pytorch" else None


def time_groups(
    trial: pipeline.Compilation,
    nodes: Sequence[Node],
    module: CompiledModule,
    inputs: Sequence[Any],
) -> list[op_times.Group]:
    gelu = trial.settings.approximate_gelu
    with module.keeping_state():
        module.compute(inputs, module.check(inputs))  # any kernels compile while others may time
        measure = functools.partial(op_times.measure, trial.graph, nodes, module, inputs, gelu)
        groups = timing.while_quiet(measure, module.device)
    op_times.cache.update({group.key: group.alone for group in groups})
    return groups


def time_calls(modules: Sequence[CompiledModule], inputs: Sequence[Any]) -> list[float]:
    """Each module's seconds for a call. They share their buffers, which end as they were."""
    calls = [functools.partial(x.compute, inputs, x.check(inputs)) for x in modules]
    with modules[0].keeping_state():
        for call in calls * 2:
            call()
        return timing.while_quiet(lambda: timing.seconds(calls), modules[0].device)

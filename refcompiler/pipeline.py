"""The stages in order. Both front doors come through here."""

import contextlib
import dataclasses
import logging
import sys
from collections.abc import Iterator

import torch
from torch.fx import GraphModule

from refcompiler import lowering, support
from refcompiler.autocast import casting, planning
from refcompiler.autocast.calibration import Data
from refcompiler.autocast.report import PrecisionReport
from refcompiler.export.program import Program, warn_of_training, weight_shapes
from refcompiler.lowering.mutation import Pure
from refcompiler.lowering.subgraphs import SubgraphTracer
from refcompiler.partitioning import SupportSummary
from refcompiler.partitioning.partitioner import partition
from refcompiler.runtime import assembly, cuda_graphs
from refcompiler.runtime.kernels import Kernels, kernels_for
from refcompiler.runtime.module import CompiledModule, Frame
from refcompiler.runtime.segment import Segment
from refcompiler.settings import Settings
from refcompiler.storage import cache

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Draft:
    """A program with its precisions planned. With a plan, it can be finished many times over."""

    program: Program
    settings: Settings
    tracer: SubgraphTracer
    pure: Pure
    plan: planning.Plan | None
    weight_shapes: dict[str, int]
    kernels: Kernels


def draft(program: Program, settings: Settings, data: Data | None = None) -> Draft:
    settings = dataclasses.replace(settings, device=program.device)
    debug(settings, "exported graph", program.graph)
    if program.is_whole_model:
        support.warn_of_absent_modules(program.graph, settings)
    warn_of_training(program.graph)
    tracer, plan, shapes = SubgraphTracer(program.fake_mode), None, weight_shapes(program.graph)
    with plain_torch(program.device):
        pure = lowering.purify(program, settings, tracer)
        if settings.enable_autocast:
            plan = planning.make_plan(pure, program, settings, tracer, data)
    kernels = kernels_for(program.device, is_dynamic=bool(program.signature.ranges))
    return Draft(program, settings, tracer, pure, plan, shapes, kernels)


def lower(draft: Draft) -> tuple[lowering.Lowered, PrecisionReport | None]:
    pure, precisions = draft.pure, None
    logger.info("lowering %d nodes", len(pure.graph.nodes))
    with plain_torch(draft.program.device):
        if draft.plan is not None:
            pure, precisions = casting.apply(pure, draft.plan, draft.tracer)
        lowered = lowering.lower(pure, draft.settings, draft.tracer)
    debug(draft.settings, "lowered graph", lowered.body)
    return lowered, precisions


def assemble(
    draft: Draft, lowered: lowering.Lowered, precisions: PrecisionReport | None
) -> CompiledModule:
    program, settings = draft.program, draft.settings
    body, summary = partition(lowered.body, settings)
    debug(settings, "partitions", summary)
    if settings.dryrun:
        print(f"Dry run: nothing was built, and the module runs in PyTorch.\n{summary}")
    else:
        summary = _build(draft, body, summary)
    assembly.prepare_for_pytorch(body)
    frame = Frame(
        program.signature,
        program.call,
        program.out_spec,
        lowered.epilogue,
        lowered.state,
        lowered.mutated,
        cuda_graphs.is_capturable(lowered.body, program.device),
        draft.weight_shapes,
    )
    return CompiledModule(frame, body, summary, precisions, settings)


def _build(draft: Draft, body: GraphModule, summary: SupportSummary) -> SupportSummary:
    settings, ranges = draft.settings, draft.program.signature.ranges
    entry = cache.Entry(body, summary, ranges, settings)
    found = entry.read()
    kernels, stored = found or (draft.kernels, {})
    built = assembly.build_segments(body, summary, ranges, settings, kernels, stored)
    if found is None and built.segments == summary.segments:
        entry.write(body)
    for child in body.children():
        if isinstance(child, Segment) and draft.program.call is None:
            child.source = None  # a graph of `torch.compile` is never saved
    return built


def finish(draft: Draft) -> CompiledModule:
    return assemble(draft, *lower(draft))


@contextlib.contextmanager
def plain_torch(device: torch.device) -> Iterator[None]:
    """Shut out the caller's modes, and leave its random numbers as they are."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        yield


def debug(settings: Settings, title: str, content: object) -> None:
    if settings.debug:
        print(f"refcompiler: {title}\n{content}\n", file=sys.stderr)

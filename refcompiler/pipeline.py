"""The stages in order. Both front doors come through here."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator

import torch
from torch.fx import GraphModule

from refcompiler import lowering, support
from refcompiler.autocast import casting, planning
from refcompiler.autocast.calibration import Data
from refcompiler.autocast.report import PrecisionReport
from refcompiler.export.program import Program
from refcompiler.lowering.mutation import Pure
from refcompiler.lowering.subgraphs import SubgraphTracer
from refcompiler.partitioning import SupportSummary
from refcompiler.partitioning.partitioner import partition
from refcompiler.runtime import assembly
from refcompiler.runtime.module import CompiledModule
from refcompiler.settings import Settings


@dataclasses.dataclass(frozen=True)
class Draft:
    """A program with its precisions planned. With a plan, it can be finished many times over."""

    program: Program
    settings: Settings
    tracer: SubgraphTracer
    pure: Pure
    plan: planning.Plan | None


def compile_program(program: Program, settings: Settings, data: Data | None) -> CompiledModule:
    return finish(draft(program, settings, data))


def draft(program: Program, settings: Settings, data: Data | None = None) -> Draft:
    settings = dataclasses.replace(settings, device=program.device)
    debug(settings, "exported graph", program.graph)
    if program.is_whole_model:
        support.warn_of_absent_modules(program.graph, settings)
    tracer, plan = SubgraphTracer(program.fake_mode), None
    with plain_torch(program.device):
        pure = lowering.purify(program, settings, tracer)
        if settings.enable_autocast:
            plan = planning.make_plan(pure, program, settings, tracer, data)
    return Draft(program, settings, tracer, pure, plan)


def lower_and_partition(
    draft: Draft,
) -> tuple[lowering.Lowered, GraphModule, SupportSummary, PrecisionReport | None]:
    """Everything before TensorRT is needed."""
    pure, precisions = draft.pure, None
    with plain_torch(draft.program.device):
        if draft.plan is not None:
            pure, precisions = casting.apply(pure, draft.plan, draft.tracer)
        lowered = lowering.lower(pure, draft.settings, draft.tracer)
    debug(draft.settings, "lowered graph", lowered.body)
    body, summary = partition(lowered.body, draft.settings)
    debug(draft.settings, "partitions", summary)
    return lowered, body, summary, precisions


def finish(draft: Draft) -> CompiledModule:
    program, settings = draft.program, draft.settings
    lowered, body, summary, precisions = lower_and_partition(draft)
    if settings.dryrun:
        print(f"Dry run: nothing was built, and the module runs in PyTorch.\n{summary}")
    else:
        summary = assembly.build_segments(body, summary, program.signature.ranges, settings)
    assembly.prepare_for_pytorch(body)
    return CompiledModule(program, lowered, body, summary, precisions, settings)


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

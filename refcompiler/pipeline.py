"""The stages in order. Both front doors come through here."""

import dataclasses
import sys

import torch
from torch.fx import GraphModule

from refcompiler.export.program import Program
from refcompiler.lowering import Lowered, lower
from refcompiler.partitioning import SupportSummary
from refcompiler.partitioning.partitioner import partition
from refcompiler.runtime import assembly
from refcompiler.runtime.module import CompiledModule
from refcompiler.settings import Settings


def lower_and_partition(
    program: Program, settings: Settings
) -> tuple[Lowered, GraphModule, SupportSummary]:
    """Everything before TensorRT is needed."""
    settings = dataclasses.replace(settings, device=program.device)
    debug(settings, "exported graph", program.graph)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(program.device.type, enabled=False),
    ):
        lowered = lower(program, settings)
    debug(settings, "lowered graph", lowered.body)
    body, summary = partition(lowered.body, settings)
    debug(settings, "partitions", summary)
    return lowered, body, summary


def compile_program(program: Program, settings: Settings) -> CompiledModule:
    settings = dataclasses.replace(settings, device=program.device)
    lowered, body, summary = lower_and_partition(program, settings)
    if settings.dryrun:
        print(f"Dry run: nothing was built, and the module runs in PyTorch.\n{summary}")
    else:
        summary = assembly.build_segments(body, summary, program.signature.ranges, settings)
    assembly.prepare_for_pytorch(body)
    return CompiledModule(program, lowered, body, summary, settings)


def debug(settings: Settings, title: str, content: object) -> None:
    if settings.debug:
        print(f"refcompiler: {title}\n{content}\n", file=sys.stderr)

"""Divides a graph into segments for TensorRT and the rest for PyTorch."""

from collections.abc import Collection
from typing import Any

from torch.fx import GraphModule

from refcompiler.ir import graphs
from refcompiler.options.settings import Settings
from refcompiler.partitioning.partitioner import SupportSummary, partition
from refcompiler.torch_compat import codegen_of

__all__ = ["SupportSummary", "fast_partition", "global_partition"]


def fast_partition(
    gm: GraphModule,
    min_block_size: int = 5,
    torch_executed_ops: Collection[Any] = (),
    **options: Any,
) -> tuple[GraphModule, SupportSummary]:
    """Split into alternating runs, the children `_run_on_acc_N` and `_run_on_gpu_N`.

    `options` are those of `compile`. `gm` is left unchanged.
    """
    return _split(gm, min_block_size, torch_executed_ops, {**options, "use_fast_partitioner": True})


def global_partition(
    gm: GraphModule,
    min_block_size: int = 5,
    torch_executed_ops: Collection[Any] = (),
    **options: Any,
) -> tuple[GraphModule, SupportSummary]:
    """Split off the largest acyclic groups as `_run_on_acc_N`; other nodes stay in the parent.

    `options` are those of `compile`. `gm` is left unchanged.
    """
    return _split(
        gm, min_block_size, torch_executed_ops, {**options, "use_fast_partitioner": False}
    )


def _split(
    gm: GraphModule, min_block_size: int, ops: Collection[Any], options: dict[str, Any]
) -> tuple[GraphModule, SupportSummary]:
    options = {**options, "min_block_size": min_block_size, "torch_executed_ops": ops}
    module, summary = partition(graphs.from_module(gm), Settings.from_options(options))
    module.graph.set_codegen(codegen_of(gm.graph))
    module.recompile()
    return module, summary

"""Times our partitioner beside torch.fx's: `python -m tools.compare_partitioners [OPS ...]`.

The graph is a chain of residual blocks, with one op in 50 left to PyTorch. The comment at the top
of refcompiler/partitioning/grouping.py has the figures.
"""

import sys
import time

import torch
from torch.fx import Graph, GraphModule
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
from torch.fx.passes.split_module import split_module

from refcompiler.partitioning import grouping
from refcompiler.partitioning.outline import outline

aten = torch.ops.aten


def chain(count):
    graph = Graph()
    x = graph.placeholder("x")
    for block in range(count // 5):
        y = x
        for op in (aten.sin, aten.cos, aten.tanh, aten.lgamma if block % 10 == 5 else aten.exp):
            y = graph.call_function(op.default, (y,))
        x = graph.call_function(aten.add.Tensor, (x, y))
    graph.output(x)
    return GraphModule({}, graph)


def timed(name, work):
    started = time.process_time()
    result = work()
    print(f"  {name:27} {time.process_time() - started:8.3f} s", flush=True)
    return result


def measure(count):
    print(f"{count} ops")
    gm = chain(count)
    nodes = list(gm.graph.nodes)[1:-1]
    accelerated = {node for node in nodes if node.target is not aten.lgamma.default}
    waits = grouping.dependencies(nodes)
    timed("largest_groups", lambda: grouping.largest_groups(waits, accelerated))
    runs = timed("alternating_runs", lambda: grouping.alternating_runs(waits, accelerated))
    theirs = CapabilityBasedPartitioner(gm, create_op_support(lambda _, n: n in accelerated), True)
    timed("CapabilityBasedPartitioner", theirs.propose_partitions)
    timed("outline", lambda: outline(gm.graph, runs, waits, lambda index, _: f"part{index}"))
    part_of = {node: index for index, run in enumerate(runs) for node in run}
    timed("split_module", lambda: split_module(gm, gm, part_of.__getitem__))


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or (300, 3000)):
        measure(count)

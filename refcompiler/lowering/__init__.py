"""Second stage: turn a captured graph into a pure one made of ops that have converters."""

import dataclasses

import torch
from torch.fx import Graph, Node

from refcompiler.export.program import Program
from refcompiler.lowering import batch_norm, epilogue, folding, mutation, regions, sizes
from refcompiler.lowering.decomposition import Decomposer
from refcompiler.lowering.subgraphs import SubgraphTracer
from refcompiler.settings import Settings


@dataclasses.dataclass(frozen=True)
class Lowered:
    """Run as `epilogue(*inputs, *state, *body(*inputs, *state))`."""

    body: Graph  # writes to no argument, and returns tensors that share no memory
    epilogue: Graph  # writes back what the model mutates, and returns the model's outputs
    state: list[torch.Tensor]  # copies of the weights that the model mutates
    mutated: list[int]  # positions of the inputs that the model mutates


def lower(program: Program, settings: Settings) -> Lowered:
    tracer = SubgraphTracer(program.fake_mode)
    graph = regions.apply_autocast(program.graph, tracer, program.device)
    pure = mutation.functionalize(graph, tracer, settings)
    body, tail = epilogue.split(pure, tracer)
    body = Decomposer(tracer, settings).run(body)
    batch_norm.fold_into_convolutions(body, program.fake_mode, settings)
    folding.fold_constants(body)
    epilogue.unshare_outputs(body)
    sizes.hoist(body)
    return Lowered(body, tail, pure.state, pure.mutated_inputs)


def shared_constants(program: Program) -> list[Node]:
    """The constants that the model writes to or returns, themselves or through a view."""
    tracer = SubgraphTracer(program.fake_mode)
    exposed = [target for node in program.graph.nodes for target in mutation.written(node)]
    roots = map(tracer.root, exposed + program.graph.output_node().all_input_nodes)
    return [node for node in roots if node.op == "get_attr"]

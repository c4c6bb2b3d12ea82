"""Second stage: turn a captured graph into a pure one made of ops that have converters."""

import dataclasses

import torch
from torch.fx import Graph, Node

from refcompiler import graphs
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


def purify(program: Program, settings: Settings, tracer: SubgraphTracer) -> mutation.Pure:
    """The half that comes before autocast, which leaves the exported ops whole."""
    for node in program.graph.nodes:
        node.meta[graphs.ORIGIN] = node.name, node.target
    graph = regions.apply_autocast(program.graph, tracer, program.device)
    return mutation.functionalize(graph, tracer, settings)


def lower(pure: mutation.Pure, settings: Settings, tracer: SubgraphTracer) -> Lowered:
    body, tail = epilogue.split(pure, tracer)
    _drop_unread_draws(body)
    body = Decomposer(tracer, settings).run(body)
    batch_norm.fold_into_convolutions(body, tracer.fake_mode, settings)
    folding.fold_constants(body)
    epilogue.unshare_outputs(body)
    sizes.hoist(body)
    inputs = len(graphs.placeholders(body)) - len(pure.state)
    return Lowered(body, tail, pure.state, [index for index in pure.updated if index < inputs])


def _drop_unread_draws(graph: Graph) -> None:
    """Such as LayerDrop's in eval mode. Beside one that is read they stay, to keep its numbers."""
    draws = [node for node in graph.nodes if graphs.is_random(node)]
    if not any(node.users for node in draws):
        for node in draws:
            graph.erase_node(node)


def shared_constants(program: Program) -> list[Node]:
    """The constants that the model writes to or returns, themselves or through a view."""
    tracer = SubgraphTracer(program.fake_mode)
    exposed = [target for node in program.graph.nodes for target in mutation.written(node)]
    roots = map(tracer.root, exposed + program.graph.output_node().all_input_nodes)
    return [node for node in roots if node.op == "get_attr"]

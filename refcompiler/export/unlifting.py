"""Puts an exported program's weights back into its graph."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule

from refcompiler.errors import ExportError
from refcompiler.ir import graphs
from refcompiler.ir.program import IN_STATE_DICT, WEIGHT_NAME
from refcompiler.torch_compat import codegen_of, is_transform, is_transformed, pytree

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


class Unlifted(NamedTuple):
    graph: Graph
    in_spec: pytree.TreeSpec
    out_spec: pytree.TreeSpec
    argument_names: Sequence[str]
    range_constraints: Mapping[Any, Any]


def from_program(program: ExportedProgram) -> Unlifted:
    """Inline the weights. Avoids `ep.module()` where possible: it is quadratic in module count."""
    parts = [x for x in program.graph_module.modules() if isinstance(x, GraphModule)]
    if any(map(is_transformed, program.constants.values())):
        raise ExportError("torch.export loses track of torch.func.grad; use ir='torch_compile'")
    if any(is_transform(node.target) for part in parts for node in part.graph.nodes):
        program = program.run_decompositions({})  # traces through them, down to plain ops
    specs, call = program.graph_signature, program.module_call_graph[0].signature
    is_plain = all(spec.kind in (*_WEIGHTS, InputKind.USER_INPUT) for spec in specs.input_specs)
    is_plain &= all(spec.kind is OutputKind.USER_OUTPUT for spec in specs.output_specs)
    if not (is_plain and call and call.forward_arg_names):
        return from_module(program.module(check_guards=False))
    weights = {**program.constants, **program.state_dict}
    graph = graphs.from_module(program.graph_module)
    for node, spec in zip(graphs.placeholders(graph), specs.input_specs, strict=True):
        if spec.kind in _WEIGHTS:
            with graph.inserting_before(node):
                weight = graphs.add_constant(graph, weights[spec.target], graphs.value(node))
            weight.meta[WEIGHT_NAME] = spec.target
            weight.meta[IN_STATE_DICT] = spec.target in program.state_dict
            node.replace_all_uses_with(weight)
            graph.erase_node(node)
    return Unlifted(
        graph, call.in_spec, call.out_spec, call.forward_arg_names, program.range_constraints
    )


def from_module(module: Any) -> Unlifted:
    info = codegen_of(module.graph).pytree_info
    graph = graphs.from_module(module)
    stored = module.state_dict()
    for node in graph.find_nodes(op="get_attr"):
        node.meta.update({WEIGHT_NAME: node.target, IN_STATE_DICT: node.target in stored})
    return Unlifted(graph, info.in_spec, info.out_spec, info.orig_args, module.range_constraints)


def is_unlifted(module: GraphModule) -> bool:
    """Whether this is `ep.module()`, with example values that still describe it."""
    if not hasattr(module, "range_constraints"):
        return False
    for node in graphs.from_module(module).nodes:
        example, weight = graphs.value(node), graphs.constant_of(node)
        if node.op == "call_function" and node.users and example is None:
            return False
        both = weight is not None and example is not None
        if both and any(getattr(weight, k) != getattr(example, k) for k in ("dtype", "device")):
            return False
    return True

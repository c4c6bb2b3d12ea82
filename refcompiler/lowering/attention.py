"""Recognises key and value heads that the model repeats itself, as grouped-query attention."""

from torch.fx import Graph, Node

from refcompiler import support
from refcompiler.ir import graphs, ops, symbols
from refcompiler.ir.ops import aten
from refcompiler.options.settings import Settings

_RESHAPES = ops.family("reshape view _unsafe_view")


def group_heads(graph: Graph, settings: Settings) -> None:
    attend = aten.scaled_dot_product_attention.default
    for node in graph.find_nodes(op="call_function", target=attend):
        given = graphs.arguments(node)
        query, key, value = given["query"], _unrepeated(given["key"]), _unrepeated(given["value"])
        if key is None or value is None or support.refusal(node, settings):
            continue
        heads = [graphs.value(x).shape[-3:-2] for x in (query, given["key"], given["value"])]
        own = [graphs.value(x).shape[1] for x in (key, value)]
        if heads[0] and not symbols.symbols_in([heads, own]) and len({*heads}) == len({*own}) == 1:
            given.update(key=key, value=value, enable_gqa=True)
            keywords = {name: given.pop(name) for name in ("scale", "enable_gqa")}
            with graph.inserting_before(node):
                grouped = graph.call_function(attend, tuple(given.values()), keywords)
            grouped.meta.update(node.meta)
            graphs.replace(node, grouped)


def _unrepeated(node: Node) -> Node | None:
    """`x`, if the node is `x[:, :, None].expand(b, h, n, s, d).reshape(b, h * n, s, d)`."""
    steps = [node]
    for kinds in (_RESHAPES, [aten.expand.default], [aten.unsqueeze.default]):
        if steps[-1].target not in kinds:
            return None
        source = steps[-1].all_input_nodes[0]
        while source.target is aten.clone.default or graphs.is_whole_slice(source):
            source = source.all_input_nodes[0]
        steps.append(source)
    repeated, expanded, spaced, x = (
        [*map(symbols.expression, graphs.value(step).shape)] for step in steps
    )
    if len(x) != 4 or len(expanded) != 5:
        return None
    (batch, heads, *rest), times = x, expanded[2]
    wanted = [[batch, heads * times, *rest], [batch, heads, times, *rest], [batch, heads, 1, *rest]]
    return steps[-1] if [repeated, expanded, spaced] == wanted else None

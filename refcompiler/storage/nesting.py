"""How a call's arguments and results are nested, as JSON. Reading imports no class."""

import collections
from typing import Any

from refcompiler.ir import records
from refcompiler.ir.records import STANDS_FOR
from refcompiler.ir.signature import LEAF
from refcompiler.options import limits
from refcompiler.options.parsers import class_name
from refcompiler.storage import values
from refcompiler.torch_compat import pytree

_NAMED_TUPLE: Any = collections.namedtuple


def encode(spec: pytree.TreeSpec, depth: int = 0) -> Any:
    limits.check(depth, limits.MAX_NESTING + 2, "the depth of a call's nesting")
    if spec.is_leaf():
        return None
    if hasattr(spec.context, STANDS_FOR):
        head = getattr(spec.context, STANDS_FOR)
    elif spec.type is _NAMED_TUPLE:
        head = {"class": class_name(spec.context), "fields": list(spec.context._fields)}
    else:
        head = {"class": class_name(spec.type), "context": values.encode(spec.context)}
    return {**head, "children": [encode(child, depth + 1) for child in spec.children()]}


def decode(tree: Any, missing: list[str], depth: int = 0) -> pytree.TreeSpec:
    """A named tuple stands for a class that is not imported, whose name joins `missing`."""
    limits.check(depth, limits.MAX_NESTING + 2, "the depth of a call's nesting")
    if tree is None:
        return LEAF
    name = values.typed(tree["class"], str)
    children = [decode(child, missing, depth + 1) for child in tree["children"]]
    if "fields" in tree:
        fields = tree["fields"]
        found = records.imported(name)
        if pytree.is_namedtuple_class(found) and list(found._fields) == fields:
            return pytree.TreeSpec(_NAMED_TUPLE, found, children)
    else:
        context = values.decode(tree["context"])
        for kind in pytree.SUPPORTED_NODES:
            if isinstance(kind, type) and class_name(kind) == name:
                return pytree.TreeSpec(kind, context, children)
        missing.append(name)
        fields = _fields(context, len(children))
    head = {key: tree[key] for key in tree if key != "children"}
    stand_in = records.stand_in([values.typed(field, str) for field in fields], head)
    return pytree.TreeSpec(_NAMED_TUPLE, stand_in, children)


def _fields(context: Any, count: int) -> list[str]:
    """Field names from a pytree context: a list (`ModelOutput`), or its first item (dataclass)."""
    for names in (context, *(context[:1] if isinstance(context, list | tuple) else ())):
        is_list = isinstance(names, list | tuple) and len(names) == count
        if is_list and all(isinstance(name, str) for name in names):
            return list(names)
    return [f"item{index}" for index in range(count)]

"""Size limits, far above real use, that reject runaway inputs early. See docs/limits.md."""

from typing import Any

from refcompiler.errors import LimitError
from refcompiler.torch_compat import pytree, pytree_children

MAX_NODES = 200_000
MAX_NESTING = 64
MAX_ELEMENTS = 1 << 40  # in one tensor that a file declares


def check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise LimitError(f"{what} is {count:,}, and the limit is {limit:,}")


def check_nesting(nest: Any, what: str) -> None:
    """Reject containers nested too deeply. It does not recurse, so cycles are safe too."""
    level = [nest]
    for _ in range(MAX_NESTING + 1):
        containers = {id(item): item for item in level if not pytree.tree_is_leaf(item)}
        level = [child for item in containers.values() for child in pytree_children(item)]
        if not level:
            return
    raise LimitError(f"{what} are nested more than {MAX_NESTING} deep, which is the limit")

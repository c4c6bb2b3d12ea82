"""`cond`, `while_loop`, `scan` and `map` as plain Python, for bodies that hold engines.

PyTorch's own ops may trace a body again when they are called, which an engine does not allow.
Each function here takes the same arguments as its op. The last holds the operands that every call
of a body gets unchanged, after any others.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Values = Sequence[Any]
Body = Callable[..., Any]


def cond(predicate: Any, then: Body, otherwise: Body, operands: Values) -> Values:
    return (then if predicate else otherwise)(*operands)


def while_loop(goes_on: Body, step: Body, carried: Values, operands: Values) -> Values:
    # A loop that is never entered must not return the very tensors that it was given.
    state: Values | None = None
    while all(goes_on(*(state or carried), *operands)):
        state = step(*(state or carried), *operands)
    return state or [x.clone() if isinstance(x, torch.Tensor) else x for x in carried]


def scan(step: Body, carried: Values, sequences: Values, operands: Values) -> Values:
    count, turns = len(carried), []
    for items in zip(*sequences, strict=True):
        results = step(*carried, *items, *operands)
        carried = results[:count]
        turns.append(results[count:])
    return *carried, *(x[0] if x[0] is None else torch.stack(x) for x in zip(*turns, strict=True))


def map_impl(step: Body, sequences: Values, operands: Values) -> Values:
    return scan(step, (), sequences, operands)


# By the op that each stands for.
FUNCTIONS: dict[Any, Callable[..., Values]] = {
    getattr(torch.ops.higher_order, function.__name__): function
    for function in (cond, while_loop, scan, map_impl)
}

"""`converter`: lets users register a TensorRT converter for an op."""

from collections.abc import Callable, Collection
from typing import Any

import torch

import refcompiler.conversion  # noqa: F401 (built-in converters first, so a user's override them)
from refcompiler.errors import OptionError
from refcompiler.options.parsers import operators
from refcompiler.support import registry
from refcompiler.torch_compat import schema, unwrap_custom_op


def converter(
    *ops: Any,
    dtypes: Collection[torch.dtype] = registry.FLOATS,
    check: Callable[..., str | None] | None = None,
    dynamic_shapes: bool = True,
) -> Callable[[registry.Function], registry.Function]:
    """Register `convert(net, *arguments)` for ops. docs/operators.md says what it can use.

    Args:
        ops: op objects, their names, or functions decorated with `torch.library.custom_op`.
        dtypes: the dtypes that the op's first tensor argument may have.
        check: gets the arguments as example values; returns why it declines, or None.
        dynamic_shapes: whether sizes may be symbolic.
    """
    try:
        overloads = operators(map(unwrap_custom_op, ops))
    except ValueError as error:
        raise OptionError(f"converter: {error}") from None
    functional = [op for op in overloads if schema(op).returns and not schema(op).is_mutable]
    if not functional:
        raise OptionError(
            "converter needs an op that returns a result and writes to no argument; "
            f"got {sorted(map(str, overloads))}"
        )
    if not isinstance(dtypes, Collection) or not dtypes or not set(dtypes) <= registry.ANY:
        known = ", ".join(sorted(map(str, registry.ANY)))
        raise OptionError(f"converter: dtypes must be a collection of {known}, not {dtypes!r}")
    if check is not None and not callable(check):
        raise OptionError(f"converter: check must be a function, not {check!r}")
    return registry.converter(
        *functional, dtypes=dtypes, check=check, dynamic_shapes=dynamic_shapes
    )

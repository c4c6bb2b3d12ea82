"""The allowlist of functions that a stored graph may call. A file can name nothing else."""

import math
import operator
import re
from collections.abc import Collection
from typing import Any

import torch

from refcompiler.errors import StorageError
from refcompiler.ir import control_flow, fused, in_place, quantized
from refcompiler.torch_compat import OpOverload, has_kernel

_ON_SIZES = {
    "operator": (
        operator,
        "abs add and_ eq floordiv ge getitem gt le lt mod mul ne neg not_ or_ pos pow sub truediv",
    ),
    "math": (math, "ceil floor sqrt trunc"),
    "torch": (torch, "_sym_sqrt sym_float sym_int sym_ite sym_max sym_min sym_not sym_sum"),
}
_CONTROL_FLOW = "auto_functionalized auto_functionalized_v2 cond map_impl out_dtype scan while_loop"
_FUNCTIONS: dict[str, Any] = {
    f"{prefix}:{name}": getattr(home, name)
    for prefix, (home, names) in {
        **_ON_SIZES,
        "higher_order": (torch.ops.higher_order, _CONTROL_FLOW),
    }.items()
    for name in names.split()
} | {"builtins:round": round}
_FUNCTIONS |= {f"control_flow:{x.__name__}": x for x in control_flow.FUNCTIONS.values()}
_FUNCTIONS |= {str(op): op for op in (in_place.WRITE_ROWS, fused.LINEAR_GELU, *quantized.OPS)}
_NAMES = {function: name for name, function in _FUNCTIONS.items()}
_BUILT_IN = ("aten", "prims")
_TOUCH_FILES = ("from_file", "save")

Trusted = Collection[str] | None  # the custom ops, or their namespaces, to allow; None allows all


def name_of(function: Any) -> str:
    if isinstance(function, OpOverload):
        return str(function)
    if function not in _NAMES:
        raise ValueError(f"the format cannot hold a call to {function!r}")
    return _NAMES[function]


def find(name: str, trusted: Trusted) -> Any:
    """Resolve a stored name."""
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    if not re.fullmatch(r"\w+\.\w+\.\w+", name, re.ASCII):
        raise ValueError(f"{name!r:.80} is not a known operator")
    space, packet, overload = name.split(".")
    is_trusted = trusted is None or not {space, f"{space}.{packet}", name}.isdisjoint(trusted)
    if space not in _BUILT_IN and not is_trusted:
        raise StorageError(
            f"it calls the custom op {name}; if you trust that, register the op and pass "
            f"trusted_ops=[{space!r}]"
        )
    op = getattr(getattr(getattr(torch.ops, space), packet, None), overload, None)
    if not isinstance(op, OpOverload):
        raise StorageError(f"it calls {name}, which is not registered in this process")
    # The other ops in these namespaces are TorchScript's, and work on more than tensors.
    is_tensor_op = has_kernel(op) and packet not in _TOUCH_FILES
    if space in _BUILT_IN and not is_tensor_op:
        raise StorageError(f"it calls {name}, which a stored graph may not")
    return op

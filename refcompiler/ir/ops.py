"""Families of ATen ops that several stages treat alike, and the definition of a view."""

from typing import Any

import torch

from refcompiler.torch_compat import OpOverload

aten = torch.ops.aten


def family(names: str) -> frozenset[OpOverload]:
    """Every overload of the named ATen ops."""
    packets = [getattr(aten, name) for name in names.split()]
    return frozenset(getattr(packet, name) for packet in packets for name in packet.overloads())


# Their results depend on how an operand lies in memory, and not only on its values.
AS_STRIDED = family("as_strided as_strided_ as_strided_copy as_strided_scatter")
CASTS = family("to _to_copy")
CONVOLUTIONS = frozenset({aten.conv1d.default, aten.conv2d.default, aten.conv3d.default})
DROPOUTS = family("dropout feature_dropout alpha_dropout feature_alpha_dropout")
UNINITIALISED = family("empty empty_like empty_permuted empty_strided new_empty new_empty_strided")
# These fail on strides other than the traced ones. In a functional graph, `reshape` can stand in.
NEEDS_TRACED_STRIDES = (aten.view.default, aten._unsafe_view.default)

# These return views, though their schemas say that they copy.
_UNDECLARED_VIEWS = {
    aten._unsafe_view.default,
    aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes.default,
}


def is_view(op: Any) -> bool:
    """Whether an op's results may share memory with its first argument, which it does not change.

    Some of these, such as `reshape`, copy for certain arguments. `SubgraphTracer.viewed` tells
    what one particular call does.
    """
    return isinstance(op, OpOverload) and (op.is_view or op in _UNDECLARED_VIEWS)

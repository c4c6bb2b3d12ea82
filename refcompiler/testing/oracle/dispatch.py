"""Names the ops that PyTorch's dispatcher runs, and tells computing from moving data about."""

import contextlib
import functools
import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from refcompiler.ir.ops import is_view
from refcompiler.torch_compat import has_kernel, is_composite

# Any backend needs these to pass tensors in and out, so they do not count as computing.
_PLUMBING = frozenset(
    """
    _assert_async _assert_scalar _assert_tensor_metadata _copy_from _copy_from_and_resize
    _foreach_copy_ _lazy_clone _local_scalar_dense _to_copy clone copy_ empty empty_like
    empty_permuted empty_strided is_nonzero is_pinned item lift_fresh_copy new_empty
    new_empty_strided record_stream resize_ set_ sym_constrain_range
    sym_constrain_range_for_size sym_numel sym_size type_as
    """.split()  # noqa: SIM905
)
_PYTORCHS_NAMESPACES = ("aten", "prims", "mkl", "mkldnn", "quantized")


def dotted(name: str) -> str:
    """An op's name as `torch.ops` spells it: "aten::add.Tensor" becomes "aten.add.Tensor"."""
    return name.replace("::", ".").removeprefix("torch.ops.")


def packet_name(op: Any) -> str:
    """An op's name without its overload, such as "aten.add"."""
    return str(op.overloadpacket) if hasattr(op, "overloadpacket") else f"higher_order.{op.name()}"


@functools.cache
def computes(name: str) -> bool:
    """Whether the op does more than view, copy or allocate."""
    namespace, _, short = name.partition(".")
    views = any(is_view(op) or torch.Tag.inplace_view in op.tags for op in _overloads(name))
    return not (views or short in _PLUMBING or namespace in ("prim", "profiler"))


@contextlib.contextmanager
def events() -> Iterator[list[Any]]:
    """Afterwards, the list holds the outermost calls of the block, each with its `children`.

    This uses the profiler, because a dispatch mode would make Dynamo give up the compiled code.
    """
    found: list[Any] = []
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        yield found
    found += profile.kineto_results.experimental_event_tree()


def computing_ops(calls: Sequence[Any], of_the_case: Collection[str]) -> set[str]:
    """The computing ops among `calls`, named as a dispatch mode would see them.

    So `linear` is named by the `addmm` that it calls, and `mean` not by the `sum` inside it.
    """
    found: set[str] = set()
    for call in calls:
        name = dotted(call.name)
        if name in of_the_case or _has_own_kernel(name):
            found.update(filter(computes, [name]))
        else:  # a composite op, one of the backend's own, or a label for the profiler
            found |= computing_ops(call.children, of_the_case)
    return found


@functools.cache
def _has_own_kernel(name: str) -> bool:
    ops = [
        op for op in _overloads(name) if has_kernel(op) and "out" not in op.name().partition(".")[2]
    ]
    return not all(map(is_composite, ops))


def _overloads(name: str) -> list[Any]:
    """The overloads of one of PyTorch's own ops. Any other name has none."""
    namespace, _, short = name.partition(".")
    if namespace not in _PYTORCHS_NAMESPACES:
        return []
    packet = getattr(getattr(torch.ops, namespace), short, None)
    return [getattr(packet, each) for each in packet.overloads()] if packet else []

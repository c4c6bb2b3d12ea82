"""Tries a changed sample in eager, with care: its numbers and sizes may no longer fit together."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch

from refcompiler.testing.cases import Random
from refcompiler.testing.opinfo import Sample
from refcompiler.testing.oracle.records import is_unchanged
from refcompiler.torch_compat import FakeTensorMode, pytree

MOST_ELEMENTS = 40_000  # in one operand
_FAKE_TENSOR_LOG = logging.getLogger(FakeTensorMode.__module__)  # logs each rejected call
_REJECTIONS = (
    RuntimeError,
    ValueError,
    IndexError,
    TypeError,
    AssertionError,
    ArithmeticError,
    AttributeError,
)


def result_shapes(
    function: Callable[..., Any], operands: Sequence[Random | torch.Tensor]
) -> list[torch.Size] | None:
    """None if the call is invalid. Fake tensors check sizes that some eager kernels read past."""

    def empty(x: Random | torch.Tensor) -> torch.Tensor:
        if isinstance(x, torch.Tensor):
            return torch.empty(x.shape, dtype=x.dtype)
        memory = torch.empty(x.shape_at("opt"), dtype=x.dtype)
        return x.then(memory) if x.then else memory

    try:
        with (
            FakeTensorMode(allow_non_fake_inputs=True),
            mock.patch.object(_FAKE_TENSOR_LOG, "disabled", True),
        ):
            return [x.shape for x in tensors_in(function(*map(empty, operands)))]
    except _REJECTIONS:
        return None


def results(sample: Sample) -> list[torch.Tensor]:
    """The tensors that eager returns for a sample. There are none if it is invalid or too large."""
    function, tensors = sample.as_function(torch.device("cpu"), copying=True)
    shapes = result_shapes(function, tensors)
    if shapes is None or any(shape.numel() > MOST_ELEMENTS for shape in shapes):
        return []
    try:
        return tensors_in(function(*tensors))
    except _REJECTIONS:
        return []


def writes_to_an_operand(sample: Sample) -> bool:
    function, tensors = sample.as_function(torch.device("cpu"))
    copies = [x.clone() for x in tensors]
    with contextlib.suppress(*_REJECTIONS):
        function(*copies)
    return not all(map(is_unchanged, copies, tensors))


def tensors_in(nest: Any) -> list[torch.Tensor]:
    return list(filter(torch.is_tensor, pytree.tree_leaves(nest)))

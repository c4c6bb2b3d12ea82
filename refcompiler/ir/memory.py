"""Which real tensors share memory."""

from typing import Any

import torch

from refcompiler import torch_compat


def overlap(first: torch.Tensor, second: Any) -> bool:
    """Whether two tensors' spans of memory meet. Ones that merely interleave count too."""
    if not isinstance(second, torch.Tensor) or not torch_compat.is_alias(first, second):
        return False
    (start, end), (other_start, other_end) = span(first), span(second)
    return start < other_end and other_start < end


def span(x: torch.Tensor) -> tuple[int, int]:
    """The offsets in its storage of a tensor's first byte, and of the byte after its last."""
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    start = int(x.storage_offset())
    return start * x.element_size(), (start + last + 1) * x.element_size()

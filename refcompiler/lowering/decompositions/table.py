"""Every decomposition, by op."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from refcompiler import torch_compat
from refcompiler.ir.ops import aten
from refcompiler.torch_compat import OpOverload

Decomposition = Callable[..., Any]

# PyTorch has these, but leaves them out of the core table.
_BORROWED = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update_functional _log_softmax
    _native_batch_norm_legit _native_batch_norm_legit_functional addmm addmv conj_physical dist elu
    _native_batch_norm_legit_no_training narrow_copy native_batch_norm native_dropout
    native_layer_norm new_empty_strided permute_copy unbind_copy view_copy
"""

_OWN: dict[OpOverload, Decomposition] = {}


def decomposes(*ops: OpOverload) -> Callable[[Decomposition], Decomposition]:
    def register(function: Decomposition) -> Decomposition:
        _OWN.update(dict.fromkeys(ops, function))
        return function

    return register


@functools.cache
def decompositions(experimental: bool) -> dict[Any, Decomposition]:
    core = torch_compat.post_autograd_decompositions()
    others = torch_compat.decomposition_table if experimental else {}
    borrowed = torch_compat.get_decompositions([getattr(aten, name) for name in _BORROWED.split()])
    # PyTorch's decompositions may produce `prims` ops, which these map back to ATen.
    primitives = torch_compat.primitives_as_aten()
    table = {**others, **primitives, **core, **borrowed, **_OWN}
    # PyTorch's returns the attention weights where the kernel returns their logsumexp.
    table.pop(aten._scaled_dot_product_flash_attention_for_cpu.default, None)
    return table


def widened(x: torch.Tensor) -> torch.Tensor:
    """Cast half precision to float32, which PyTorch's kernels compute in."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def positions(count: Any, like: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """0 to `count - 1`, shaped to broadcast along one dimension of a tensor."""
    trailing = [1] * (-1 - dim if dim < 0 else like.dim() - 1 - dim)
    return torch.arange(count, device=like.device).reshape(count, *trailing)


def take(x: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    """Gather along `dim`, which the dimensions of `index` replace in the result."""
    return aten.index(x, [*[None] * (dim % x.dim()), index])

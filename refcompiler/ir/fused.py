"""`linear_gelu`: a linear layer and the tanh form of GELU, which cuBLAS runs as one kernel."""

import torch
import torch.nn.functional as F

from refcompiler import torch_compat

_library = torch.library.Library("refcompiler", "FRAGMENT")
_library.define("linear_gelu(Tensor x, Tensor weight, Tensor bias) -> Tensor")
LINEAR_GELU = torch.ops.refcompiler.linear_gelu.default


def _linear_gelu(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    if not x.is_cuda:  # there PyTorch's fused op computes the exact form
        return F.gelu(F.linear(x, weight, bias), approximate="tanh")
    rows = x.reshape(-1, x.shape[-1])
    result = torch_compat.addmm_activation(bias, rows, weight.T, use_gelu=True)
    return result.view(*x.shape[:-1], len(bias))


_library.impl("linear_gelu", _linear_gelu, "CompositeExplicitAutograd")

"""A Python float that changes between calls, as the argument of one op.

Dynamo makes such a float an input of the graph. A backend that needs a constant there must add a
guard. Each op has its own case, since one op's guard would compile the others again too.
"""

import torch
import torch.nn.functional as F

from refcompiler.testing.cases import Cases, Random

cases = Cases("sequences/changing-float", one_frontend=True)

USUAL = {
    "add": lambda x, y, s: torch.add(x, y, alpha=s),
    "add_": lambda x, y, s: x.add_(y, alpha=-s),
    "addcdiv_": lambda x, y, s: x.addcdiv_(y, y.exp(), value=s),
    "addcmul_": lambda x, y, s: x.addcmul_(y, y, value=s),
    "addmm": lambda x, y, s: torch.addmm(x, x, y, beta=s, alpha=1 - s),
    "attention": lambda x, y, s: F.scaled_dot_product_attention(x[None], y[None], y[None], scale=s),
    "clamp": lambda x, y, s: x.clamp(-s, s),
    "compare": lambda x, y, s: x > s,
    "fill_": lambda x, y, s: x.fill_(s) + y,
    "full": lambda x, y, s: x + torch.full((4,), s, device=x.device),
    "layer_norm": lambda x, y, s: F.layer_norm(x, [4], eps=s),
    "leaky_relu": lambda x, y, s: F.leaky_relu(x, s),
    "lerp_": lambda x, y, s: x.lerp_(y, s),
    "masked_fill": lambda x, y, s: x.masked_fill(y < 0, s),
    "pow": lambda x, y, s: x.abs() ** s + s**y,
    "tensor": lambda x, y, s: x * torch.tensor(s, device=x.device),
    "where": lambda x, y, s: torch.where(y < 0, x, s),
}
OTHERS = {
    "addcdiv": lambda x, y, s: torch.addcdiv(x, y, y.exp(), value=s),
    "addcmul": lambda x, y, s: torch.addcmul(x, y, y, value=s),
    "cross_entropy": lambda x, y, s: F.cross_entropy(x, y.argmax(1), label_smoothing=s),
    "elu": lambda x, y, s: F.elu(x, s),
    "foreach": lambda x, y, s: torch._foreach_add([x], [y], alpha=s),
    "hardtanh": lambda x, y, s: F.hardtanh(x, -s, s),
    "index_add": lambda x, y, s: x.index_add(0, y.argmax(1), y, alpha=s),
    "norm": lambda x, y, s: torch.linalg.vector_norm(x, 1 + s, 1),
    "pad": lambda x, y, s: F.pad(x, (1, 0), value=s),
    "remainder": lambda x, y, s: x % s,
    "smooth_l1_loss": lambda x, y, s: F.smooth_l1_loss(x, y, beta=s),
    "softplus": lambda x, y, s: F.softplus(x, s),
    "threshold": lambda x, y, s: F.threshold(x, s, -s),
}
FIRST, *MORE = ((Random(4, 4), Random(4, 4), s) for s in (0.75, 0.25, 0.625, 0.375))

for tier, functions in (("standard", USUAL), ("full", OTHERS)):
    for name, function in functions.items():
        cases.add(name, function, *FIRST, more=MORE, recompiles=True, may_fall_back=True, tier=tier)

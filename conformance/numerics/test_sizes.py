"""Long axes, where a kernel splits its work, has a partial last block, or accumulates error."""

from pathlib import Path

import torch
import torch.nn.functional as F

from refcompiler.testing.cases import Case, Cases, Random
from refcompiler.testing.templates import bundles, parsing
from refcompiler.testing.templates.bundles import Axis
from refcompiler.testing.templates.programs import Setting

from ..common import to_full_tier

cases = Cases("sizes", one_frontend=True)
LONG = 70_001  # odd, and beyond 16 bits

ON_A_LONG_AXIS = {
    "pointwise": lambda x: (x * 2 + 1).relu() - x.tanh(),
    "reductions": lambda x: (x.sum(1), x.mean(1), x.var(1), x.amax(1), x.amin(1)),
    "argmax": lambda x: (x + torch.arange(LONG, device=x.device) // (LONG - 9) * 99).argmax(1),
    "softmax": lambda x: x.softmax(1),
    "transpose": lambda x: x.T.flip(0).reshape(-1),
}
for name, function in ON_A_LONG_AXIS.items():
    cases.add(name, function, Random(3, LONG))
cases.add(
    "embedding",
    F.embedding,
    Random(9, dtype=torch.int64, within=(LONG - 99, LONG)),
    Random(LONG, 2),
)
cases.add("scans", lambda x: (x.cumsum(1), x.topk(3).values, x.sort().values), Random(2, 1031))
cases.add("layer_norm", lambda x: F.layer_norm(x, x.shape[1:]), Random(3, 4099))
cases.add("attention", F.scaled_dot_product_attention, *[Random(1, 2, 259, 16)] * 3)
cases.add("cat-of-many", lambda x: torch.cat([x * n for n in range(1, 19)]), Random(3))
cases.add("matmul", torch.matmul, Random(131, 1031), Random(1031, 67))
cases.add("convolution", F.conv2d, Random(33, 3, 35, 37), Random(17, 3, 7, 7))
cases.add("counts", lambda x: (x.sum(), x.cumsum(0)[-1]), Random(2 * LONG, dtype=torch.bool))
cases.add("any-of-many", lambda x: (x.any(1), x.all(1)), torch.ones(2, 2**16, dtype=torch.bool))
cases.add("int32-sum", torch.sum, Random(1031, dtype=torch.int32, within=(2**29, 2**31 - 1)))


def on_late_marks(function, **fields):
    """Past 2**24, float32 no longer holds each position. The mask is too large to make early."""

    def make(case_id, device):
        mask = torch.zeros(2**24 + 8, dtype=torch.bool)
        mask[-7::2] = True
        return Case(case_id, function, [mask], **fields)

    return make


cases.defer(
    "nonzero-past-24-bits",
    on_late_marks(torch.nonzero, captures_data=True, may_fall_back=True),
    "standard",
)
cases.defer("argmax-past-24-bits", on_late_marks(lambda x: x[:-6].int().argmax()), "full")

# With terms of one sign, a running sum kept in half precision soon stops growing.
ACCUMULATING = {
    "sums": lambda x: (x.sum(1), x.T.sum(0), x.mean(1), x.var(1), x.norm(dim=1)),
    "cumsum": lambda x: x.cumsum(1),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(1)),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "pool": lambda x: F.adaptive_avg_pool2d(x.view(4, 64, 64), 1),
    "products": lambda x: (x @ x.T, F.linear(x, x), torch.bmm(x[:, None], x[..., None])),
    "convolution": lambda x: F.conv2d(x.view(4, 256, 4, 4), x.view(4, 256, 4, 4)),
}
for name, function in ACCUMULATING.items():
    for dtype in (torch.float16, torch.bfloat16):
        cases.add(
            f"accumulate/{name}/{dtype}", function, Random(4, 4096, dtype=dtype, within=(0, 1))
        )

TEMPLATES = parsing.read(Path(__file__).with_name("templates"))
for template in TEMPLATES:
    dtypes = {"float32": "standard", "float16": "standard", "bfloat16": "full"}
    for name in ["float32"] if "float32_only" in template.flags else dtypes:
        axis = Axis([Setting(getattr(torch, name))], changes=True, shares_inputs=True)
        bundles.add(cases, template, name, axis, dtypes[name])

to_full_tier(cases, "batches-past-16-bits/float32 long-rows/float16 wide-layers/float16")

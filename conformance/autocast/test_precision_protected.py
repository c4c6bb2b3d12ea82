"""Autocast: an op that a rule keeps in float32 is really computed in float32."""

from functools import partial

import torch
from torch import bfloat16, float16, float32

from refcompiler.testing.cases import Cases, Net, Random

from ..common import INF
from .shared import LOUD, LOW, QUIET, SMALL, WIDE, X, add_to, normed

cases = Cases("precision", one_frontend=True)
add = partial(add_to, cases)
aten = torch.ops.aten

# Each of these overflows or cancels if the protected op really runs in low precision, even when
# its result is then cast to float32. tests/autocast/test_autocast.py checks that they do.

NO_RANGE = {"max_output_threshold": INF}


def in_region(x):
    with torch.autocast(x.device.type, enabled=False):
        return (x + 300) - 300


def protected(name, model, *args, outputs, rules, lows=(float16,), **fields):
    add(
        f"protected/{name}",
        model,
        *args,
        outputs=outputs,
        rules=rules,
        lows=lows,
        protected=True,
        **fields,
    )


protected("squares-by-range", Net(normed), WIDE, outputs=[LOW], rules={}, quick=True)
protected(
    "squares-by-name",
    Net(normed),
    WIDE,
    outputs=[LOW],
    rules={**NO_RANGE, "excluded_nodes": ["^0$"]},
)
protected(
    "exp-by-range",
    lambda x: x.exp().log(),
    Random(16, within=(12, 20)),
    outputs=[float32],
    rules={},
)
protected(
    "exp-by-op",
    lambda x: x.exp().log(),
    Random(16, within=(12, 20)),
    outputs=[float32],
    rules={**NO_RANGE, "excluded_ops": [aten.exp, aten.log]},
)
protected(
    "input-by-range",
    lambda x: x.view(-1).log(),
    Random(4, 16, within=(1e5, 1e6)),
    outputs=[float32],
    rules={},
)
protected(
    "view-before-an-excluded-op",
    lambda x: x.view(-1).log(),
    Random(4, 16, within=(1e5, 1e6)),
    outputs=[float32],
    rules={**NO_RANGE, "excluded_ops": [aten.log]},
)
protected("product-by-range", lambda x: (x @ x.T).sqrt(), WIDE, outputs=[float32], rules={})
protected(
    "product-by-depth",
    lambda x: x @ x.T,
    Random(4, 512, within=(20, 30)),
    outputs=[float32],
    rules={**NO_RANGE, "max_depth_of_reduction": 256},
)
protected(
    "sum-by-depth",
    lambda x: x.sum(1),
    Random(4, 512, within=(300, 400)),
    outputs=[float32],
    rules={**NO_RANGE, "max_depth_of_reduction": 256},
)
protected(
    "loud-only-in-calibration",
    lambda x: (x * x).sqrt(),
    SMALL,
    more=[(WIDE,)],
    outputs=[float32],
    rules={"calibration_dataloader": [QUIET, LOUD]},
)
BOTH = (float16, bfloat16)
TINY = Random(4, 16, within=(0.01, 0.02))
protected(
    "cancellation-by-range",
    lambda x: (x + 3000) - 3000,
    TINY,
    outputs=[float32],
    rules={},
    lows=BOTH,
)
protected(
    "cancellation-by-op",
    lambda x: (x + 300) - 300,
    TINY,
    outputs=[float32],
    rules={"excluded_ops": [aten.add, aten.sub]},
    lows=BOTH,
    quick=True,
)
protected(
    "cancellation-by-name",
    lambda x, y: ((x + y) - y).sin(),
    TINY,
    WIDE,
    outputs=[LOW],
    rules={"excluded_nodes": ["add", "sub"]},
    lows=BOTH,
)
protected(
    "underflow-by-op",
    lambda x: (x * 1e-9).log(),
    SMALL,
    outputs=[float32],
    rules={"excluded_ops": [aten.mul, aten.log]},
)
add("region/protects-a-cancellation", in_region, TINY, outputs=[float32], protected=True)
add(
    "scalar-beyond-float16",
    lambda x, mask: x.masked_fill(mask, -1e9).softmax(-1),
    X,
    torch.tensor([[True], [False], [False], [False]]),
    outputs=[float32],
    lows=[float16],
)


def squares_after_break(x):
    y = x + 1
    torch._dynamo.graph_break()
    return (y * y).sqrt()


protected(
    "calibrated-after-a-break",
    squares_after_break,
    SMALL,
    more=[(WIDE,)],
    outputs=[float32],
    rules={"calibration_dataloader": [QUIET[:2], LOUD[:1]]},
    breaks_graph=True,
)

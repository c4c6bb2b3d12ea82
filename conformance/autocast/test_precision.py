"""Autocast: each node runs in half precision unless a rule keeps it in float32."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, int64, nn

from refcompiler.testing.cases import Cases, Dynamic, Net, Random

from ..common import INF
from .shared import IMAGE, LARGE, LOUD, LOW, QUIET, SMALL, Named, X, add_to

cases = Cases("precision", one_frontend=True)
add = partial(add_to, cases)
aten = torch.ops.aten


# When no rule applies, everything runs in half precision.

BY_DEFAULT = {
    "linear": (Net(partial(nn.Linear, 16, 8)), X),
    "convolution": (Net(partial(nn.Conv2d, 4, 8, 3)), IMAGE),
    "conv-norm-relu": (
        Net(lambda: nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True))),
        IMAGE,
    ),
    "layer_norm": (Net(partial(nn.LayerNorm, 16)), X),
    "embedding": (Net(partial(nn.Embedding, 3000, 4)), Random(9, dtype=int64, within=(2049, 3000))),
    "pools": (lambda x: F.avg_pool2d(F.max_pool2d(x, 2), 2), IMAGE),
    "matmul": (lambda x, y: x @ y.T, X, X),
    "attention": (F.scaled_dot_product_attention, IMAGE, IMAGE, IMAGE),
    "pointwise": (lambda x: F.gelu(x * 0.5 + 1).tanh(), X),
    "softmax": (lambda x: x.softmax(-1), X),
    "mean": (lambda x: x.abs().mean(-1), X),
    "cat": (lambda x, y: torch.cat([x, y.flip(0)]), X, X),
    "zero-dim-operand": (torch.mul, X, Random()),
    "made-in-the-model": (lambda x: x + torch.arange(16, device=x.device) / 16, X),
    "widened-in-the-model": (lambda x: x.float().sin(), Random(4, 16, dtype=float16)),
    "inputs-of-two-dtypes": (torch.add, X, Random(16, dtype=bfloat16)),
}
for name, (model, *args) in BY_DEFAULT.items():
    add(f"low/{name}", model, *args, outputs=[LOW], segments=1, quick=name == "conv-norm-relu")

add("outputs/an-input-keeps-its-dtype", lambda x: (x, x + 1), X, outputs=[float32, LOW])
add("outputs/cast-in-the-model", lambda x: (x + 1).float(), X, outputs=[float32])
add("outputs/dtype-argument", lambda x: (x * x).sum(1, dtype=float32), X, outputs=[float32])
add("outputs/several-from-one-op", lambda x: (x + 1).split(8, 1), X, outputs=[LOW] * 2)
add(
    "outputs/values-and-indices",
    lambda x: (x * 2).max(1),
    torch.eye(4).flip(0),
    outputs=[LOW, int64],
    may_fall_back=True,
)

# Integers, masks, float64 and values that need all their bits are never cast to half precision.

BIG = Random(4, 16, dtype=int64, within=(2**40, 2**41))
add("uncast/integers", lambda x, n: (x * 2, n + 1), X, BIG, outputs=[LOW, int64])
add(
    "uncast/indices",
    lambda x, i: x[i] * 2,
    Random(5000),
    Random(8, dtype=int64, within=(4097, 5000)),
    outputs=[LOW],
)
add(
    "uncast/mask",
    lambda x, mask: (x.masked_fill(mask, -INF).softmax(-1), ~mask),
    X,
    torch.arange(16) % 3 == 0,
    outputs=[LOW, torch.bool],
)
add(
    "uncast/float-to-index",
    lambda x: (x.long(), x > 300.1),
    torch.tensor([257.0, 300.05, 300.11]),
    outputs=[int64, torch.bool],
)
add(
    "uncast/float64",
    lambda x, y: (x * 2, (y + 1e-9) - y),
    X,
    Random(8, dtype=torch.float64),
    outputs=[LOW, torch.float64],
    may_fall_back=True,
)
add("uncast/bits", lambda x: x.view(torch.int32) + 1, X, outputs=[torch.int32], may_fall_back=True)
add(
    "uncast/no-short-kernel",
    lambda x: torch.linalg.inv(x * 2),
    torch.eye(3) + 0.25,
    outputs=[float32],
    may_fall_back=True,
)
add("uncast/written-input", lambda x: x.add_(1e-4) * 2, X, outputs=[LOW], protected=True)
add(
    "dynamic/sizes",
    lambda x: (x.reshape(x.shape[0], 2, -1).abs().mean(1) * x.shape[0], x.shape[0] * 2049),
    Random(Dynamic(1, 3, 9), 16),
    outputs=[LOW, None],
    segments=1,
)
add(
    "dynamic/split",
    lambda x: torch.mul(*x.sin().chunk(2, dim=1)),
    Random(Dynamic(2, 3, 9), 16),
    outputs=[LOW],
    rules={"excluded_ops": [aten.chunk]},
    segments=1,
)

# The name and op rules: `excluded_nodes` and `excluded_ops` keep matching nodes in float32.


def kept(*positions):
    """The dtypes of `Named`'s five outputs, when those at these positions stay in float32."""
    return [float32 if index in positions else LOW for index in range(5)]


BY_NAME = {
    "anywhere": (["relu"], kept(2, 4)),
    "anchored": (["^conv1$"], kept(0)),
    "prefix": (["^conv1"], kept(0, 1)),
    "whole-block": (["^block$"], kept(3, 4)),
    "path": ([r"block\.relu"], kept(4)),
    "node-name": (["^tanh$", "conv10"], kept(1, 3)),
}
for name, (patterns, outputs) in BY_NAME.items():
    add(
        f"name/{name}",
        Net(Named),
        IMAGE,
        outputs=outputs,
        rules={"excluded_nodes": patterns},
        segments=1,
        quick=name == "anchored",
    )

BY_OP = {
    "string": (["torch.ops.aten.conv2d.default"], kept(0, 1)),
    "overload": ([aten.tanh.default], kept(3)),
    "also-in-place": ([aten.relu], kept(2, 4)),
    "only-in-place": ([aten.relu_.default], kept(4)),
}
for name, (ops, outputs) in BY_OP.items():
    add(f"op/{name}", Net(Named), IMAGE, outputs=outputs, rules={"excluded_ops": ops}, segments=1)

add(
    "own-rule",
    Net(Named),
    IMAGE,
    outputs=kept(3),
    rules={"rules": [lambda node: node.modules == ("block",)]},
)

# The range rule: a node stays in float32 if its inputs or outputs exceed `max_output_threshold`.


def heavy_linear():
    layer = nn.Linear(16, 8)
    layer.weight.data[0, 0] = 600
    return layer


add(
    "range/input", lambda x: (x / 1000, (x / 1000).sin()), LARGE, outputs=[float32, LOW], quick=True
)
add("range/output", lambda x: (x * 100, x * 1000), SMALL, outputs=[LOW, float32])
add("range/negative", lambda x: x * -1000, SMALL, outputs=[float32])
add("range/weight", Net(heavy_linear), Random(4, 16, within=(0, 0.1)), outputs=[float32])
add("range/at-the-threshold", torch.neg, torch.tensor([512.0, 1]), outputs=[LOW])
add(
    "range/lower-threshold",
    lambda x: (x * 2, x * 20),
    SMALL,
    outputs=[LOW, float32],
    rules={"max_output_threshold": 10},
)
add("range/higher-threshold", torch.neg, LARGE, outputs=[LOW], rules={"max_output_threshold": 1000})


LOADERS = {
    "tensors": [QUIET, LOUD, QUIET],
    "tuples-with-labels": [(QUIET, torch.arange(4)), (LOUD, torch.arange(4))],
    "lists": [[QUIET], [LOUD]],
    "short-last-batch": [QUIET[:3], LOUD[:1]],
    "larger-batch": [torch.cat([QUIET, QUIET, LOUD[:1]])],
}
for name, loader in LOADERS.items():
    add(
        f"calibration/{name}",
        lambda x: (x + 1, (x * x).view(x.shape[0], 2, 8)),
        SMALL,
        outputs=[LOW, float32],
        rules={"calibration_dataloader": loader},
        lows=[float16],
        quick=name == "short-last-batch",
    )
add(
    "calibration/dicts",
    lambda *, x, y: (x * x, y * y),
    kwargs={"x": SMALL, "y": SMALL},
    outputs=[LOW, float32],
    rules={"calibration_dataloader": [{"y": LOUD, "label": torch.arange(4), "x": QUIET}]},
)
add(
    "calibration/loader-replaces-examples",
    torch.neg,
    LARGE,
    outputs=[LOW],
    rules={"calibration_dataloader": [QUIET]},
)

# The depth rule: an op stays in float32 if it sums more than `max_depth_of_reduction` terms. Each
# entry starts with its op's depth, and is tested with a limit of depth - 1 and of depth.

DEPTHS = {
    "matmul": (16, lambda x, y: x @ y.T, X, X),
    "linear": (16, Net(partial(nn.Linear, 16, 40)), X),
    "einsum": (64, lambda x: torch.einsum("ncij,mcij->ncm", x, x), IMAGE),
    "convolution": (18, Net(partial(nn.Conv2d, 4, 8, 3, groups=2)), IMAGE),
    "attention": (
        24,
        F.scaled_dot_product_attention,
        Random(1, 2, 4, 8),
        *[Random(1, 2, 24, 8)] * 2,
    ),
    "sum": (32, lambda x: x.sum((1, 3)), IMAGE),
    "mean": (512, lambda x: x.mean(), IMAGE),
    "dynamic-mean": (40, lambda x: x.mean(0), Random(Dynamic(2, 3, 40), 4)),
    "layer_norm": (64, Net(partial(nn.LayerNorm, (8, 8))), IMAGE),
    "group_norm": (128, Net(partial(nn.GroupNorm, 2, 4)), IMAGE),
    "vector_norm": (16, lambda x: torch.linalg.vector_norm(x, dim=1), X),
    "avg_pool": (6, lambda x: F.avg_pool2d(x, (2, 3)), IMAGE),
    "global_pool": (64, lambda x: F.adaptive_avg_pool2d(x, 1), IMAGE),
}
for name, (depth, model, *args) in DEPTHS.items():
    for limit, dtype in ((depth - 1, float32), (depth, LOW)):
        add(
            f"depth/{name}/limit={limit}",
            model,
            *args,
            outputs=[dtype],
            rules={"max_depth_of_reduction": limit},
            lows=[float16],
            may_fall_back=name in ("group_norm", "vector_norm"),
        )

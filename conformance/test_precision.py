"""Autocast: each node runs in a short float unless a rule keeps it in float32."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, int64, nn

from refcompiler.testing.cases import Cases, Dynamic, Net, Random

from .common import INF, quick_if
from .test_models import MODELS

cases = Cases("precision")
aten = torch.ops.aten
LOW = "low"  # in a list of output dtypes: the case's short float
X, IMAGE = Random(4, 16), Random(2, 4, 8, 8)


def add(name, model, *args, outputs, lows=(float16, bfloat16), quick=False, rules=None, **fields):
    slow = name.startswith("models/")
    for low in lows:
        options = {f"autocast_{rule}": value for rule, value in (rules or {}).items()}
        cases.add(
            f"{name}/{low}",
            model,
            *args,
            options={"enable_autocast": True, "autocast_low_precision_type": low, **options},
            output_dtypes=[low if dtype is LOW else dtype for dtype in outputs],
            tier="full" if slow and low != lows[0] else quick_if(quick and low == lows[0]),
            **fields,
        )


# With no rule in play, everything is low.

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

# What is not a short-float matter is never cast.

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

# The name and op rules.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.relu = nn.Conv2d(4, 4, 1), nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.conv1(x)
        return y.tanh(), self.relu(y + 1)


class Named(nn.Module):
    """Returns conv1, conv10, a functional relu, and the block's tanh and relu."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv10, self.block = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1), Block()

    def forward(self, x):
        first = self.conv1(x)
        second = self.conv10(first)
        return first, second, F.relu(second), *self.block(second)


def kept(*positions):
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

# The range rule.

SMALL, LARGE = Random(4, 16, within=(1, 2)), Random(4, 16, within=(600, 700))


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

QUIET, LOUD = torch.ones(4, 16), torch.full((4, 16), 30.0)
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

# The depth rule: kept when the limit is one below the op's depth, and not when it equals it.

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

# Each of these overflows or cancels if the protected op really runs in low precision, even when
# its result is then cast to float32. tests/test_autocast.py checks that they do.

NO_RANGE = {"max_output_threshold": INF}
WIDE = Random(4, 16, within=(300, 400))


class Squares(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.scale


def normed():
    return nn.Sequential(Squares(), nn.Linear(16, 8))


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

# A torch.autocast region has the dtypes that PyTorch gives it on that device.


class Regions(nn.Module):
    def __init__(self, outer, inner=None):
        super().__init__()
        self.outer, self.inner = outer, inner
        self.before, self.first, self.second = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        x = self.before(x)
        with torch.autocast(**{"device_type": x.device.type, **self.outer}):
            first = self.first(x)
            if self.inner is None:
                second = self.second(x)
            else:
                with torch.autocast(x.device.type, **self.inner):
                    second = self.second(x)
            mixed, logarithm = first + x, (first.abs() + 1).log()
        return first, second, mixed, logarithm, first * second


REGIONS = {
    "float16": ({"dtype": float16},),
    "bfloat16": ({"dtype": bfloat16},),
    "float32": ({"dtype": float32},),
    "disabled": ({"enabled": False},),
    "disabled-inside": ({"dtype": float16}, {"enabled": False}),
    "enabled-inside": ({"enabled": False}, {"dtype": bfloat16}),
    "other-dtype-inside": ({"dtype": bfloat16}, {"dtype": float16}),
    "inherited-inside": ({"dtype": float16}, {}),
    "cpu-only": ({"device_type": "cpu", "dtype": bfloat16},),
}
for name, arguments in REGIONS.items():
    add(
        f"region/{name}",
        Net(partial(Regions, *arguments)),
        X,
        outputs=[None] * 4 + [LOW],
        segments=1,
    )


class WorkedExample(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.relu1, self.pool1 = (
            nn.Conv2d(3, 8, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
        self.conv2, self.relu2, self.pool2 = (
            nn.Conv2d(8, 16, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
        self.flatten, self.fc1 = nn.Flatten(), nn.Linear(16 * 8 * 8, 10)

    def forward(self, x):
        values = [x]
        for layer in (
            self.conv1,
            self.relu1,
            self.pool1,
            self.conv2,
            self.relu2,
            self.pool2,
            self.flatten,
        ):
            values.append(layer(values[-1]))
        with torch.autocast(x.device.type, dtype=float16):
            scores = self.fc1(values[-1])
            return *values, scores, torch.log(torch.abs(scores) + 1)


PICTURES = torch.randn(7, 3, 32, 32, generator=torch.Generator().manual_seed(0))
add(
    "worked-example",
    Net(WorkedExample),
    Random(8, 3, 32, 32),
    outputs=[float32, float32, float32, LOW, LOW, float32, LOW, float32, float16, None],
    rules={
        "excluded_nodes": {"^conv1$", "relu"},
        "excluded_ops": {"torch.ops.aten.flatten.using_ints"},
        "calibration_dataloader": PICTURES.split(2),
    },
    lows=[bfloat16],
    segments=1,
    quick=True,
)

# Under torch.compile, code after a graph break must still see the model's own dtypes.


class Interrupted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        x = self.first(x)
        torch._dynamo.graph_break()
        return self.second(x)


def squares_after_break(x):
    y = x + 1
    torch._dynamo.graph_break()
    return (y * y).sqrt()


add("graph-break/last-graph-is-low", Net(Interrupted), X, outputs=[LOW], breaks_graph=True)
add(
    "graph-break/in-a-submodule",
    Net(lambda: nn.Sequential(Interrupted(), nn.Linear(16, 4))),
    X,
    outputs=[float32],
    breaks_graph=True,
)
protected(
    "calibrated-after-a-break",
    squares_after_break,
    SMALL,
    more=[(WIDE,)],
    outputs=[float32],
    rules={"calibration_dataloader": [QUIET[:2], LOUD[:1]]},
    breaks_graph=True,
)

# Whole models, `enabled_precisions`, and the error budget.

for name, (build, inputs) in MODELS.items():
    add(
        f"models/{name}",
        Net(build),
        inputs(float32, False),
        outputs=[LOW] * (2 if name == "bert" else 1),
        segments=1,
    )

KEEPS_DTYPES = {
    "float32-model": (Net(Named), IMAGE),
    "float16-model": (Net(Named, float16), Random(2, 4, 8, 8, dtype=float16)),
    "views": (lambda x: (x[0], (y := x.sin()), y.T), X),
    "overflow": (Net(normed), WIDE),
}
for name, (model, *args) in KEEPS_DTYPES.items():
    for label, precisions in {"half": {float16}, "float+bfloat16": {float32, bfloat16}}.items():
        options = {"enabled_precisions": precisions}
        cases.add(f"enabled_precisions/{label}/{name}", model, *args, options=options, segments=1)


class Sensitive(nn.Module):
    """Nothing here is large enough for the range rule, and yet the middle cancels."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return self.second((self.first(x) + 400) - 400)


for low, tolerance in ((float16, 1e-2), (bfloat16, 2e-2)):
    cases.add(
        f"budget/cancellation/{low}",
        Net(Sensitive),
        PICTURES[0, 0, :4, :16],
        options={"autocast_tolerance": tolerance, "autocast_low_precision_type": low},
        output_dtypes=[low],
        protected=True,
        segments=1,
    )

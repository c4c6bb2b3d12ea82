"""How many segments a model is cut into, and what they hold."""

import torch
from torch import nn

from refcompiler.testing.cases import Cases, Net, Random

from ..common import quick_if

cases = Cases("segments")
ADD, TANH = "torch.ops.aten.add.Tensor", "torch.ops.aten.tanh.default"
X = Random(4, 8)


def five_ops(x, y):
    return torch.mean(2 * (x - y + x) + y, dim=1)


def sandwich(x, y):
    """Two ops, the one to exclude, then three more."""
    return (torch.tanh(x * y - x) * x).sin() - y


def chain(x, y):
    for _ in range(3):
        x = torch.tanh(x * y)
    return x - y


def diamond(x, y):
    """The two multiplications cannot share a segment: the excluded tanh lies between them."""
    shared = x * y
    return shared.tanh() * shared.sin()


def side_branch(x, y):
    """The excluded op reads only an input, so everything else fits in one segment."""
    return (x * y).sin() - y.tanh()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x).sigmoid()


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.act = Block(), nn.GELU()

    def forward(self, x):
        return self.act(self.block(x.sin()) * 2).cos()


def convolutional():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    )


def add(name, model, *inputs, quick=False, options, **expected):
    for partitioner in ("fast", "global"):
        chosen = {"min_block_size": 1, "use_fast_partitioner": partitioner == "fast", **options}
        # How an op or a module is named and kept whole does not depend on the partitioner.
        is_repeat = partitioner == "global" and name.startswith(("op-as", "excluded", "module-by"))
        tier = "full" if is_repeat and not quick else quick_if(quick)
        cases.add(f"{partitioner}/{name}", model, *inputs, options=chosen, tier=tier, **expected)


for size, segments in ((1, 1), (5, 1), (6, 0)):
    options = {"min_block_size": size}
    add(
        f"five-ops/block={size}",
        five_ops,
        X,
        X,
        options=options,
        segments=segments,
        may_fall_back=not segments,
    )

for size, segments in ((1, 2), (2, 2), (3, 1), (4, 0)):
    options = {"torch_executed_ops": {TANH}, "min_block_size": size}
    add(
        f"sandwich/block={size}",
        sandwich,
        X,
        X,
        options=options,
        segments=segments,
        in_pytorch=["tanh"],
        may_fall_back=segments < 2,
        quick=size == 3,
    )

for model, segments in ((chain, 4), (diamond, 2), (side_branch, 1)):
    options = {"torch_executed_ops": {TANH}}
    add(
        model.__name__,
        model,
        X,
        X,
        options=options,
        segments=segments,
        in_pytorch=["tanh"],
        quick=model is diamond,
    )

SPELLINGS = {
    "string": TANH,
    "short-string": "aten.tanh",
    "overload": torch.ops.aten.tanh.default,
    "packet": torch.ops.aten.tanh,
}
for name, op in SPELLINGS.items():
    add(
        f"op-as-{name}",
        sandwich,
        X,
        X,
        options={"torch_executed_ops": [op]},
        segments=2,
        in_pytorch=["tanh"],
    )

WOULD_BE_DECOMPOSED = {
    "silu.default": nn.functional.silu,
    "hardswish.default": nn.functional.hardswish,
    "softmax.int": lambda x: x.softmax(-1),
    "_softmax.default": lambda x: x.softmax(-1),
    "layer_norm.default": lambda x: nn.functional.layer_norm(x, [8]),
}
for op, function in WOULD_BE_DECOMPOSED.items():
    add(
        f"excluded/{op}",
        lambda x, function=function: function(x * 2) - x,
        X,
        options={"torch_executed_ops": {f"torch.ops.aten.{op}"}},
        segments=2,
        in_pytorch=[op.split(".")[0]],
    )

for op, segments in (("convolution", 1), ("conv2d", 1), ("relu", 2)):
    options = {"torch_executed_ops": {f"torch.ops.aten.{op}.default"}}
    add(
        f"excluded/{op}",
        Net(convolutional),
        Random(2, 3, 8, 8),
        options=options,
        segments=segments,
        in_pytorch=[op],
    )

add(
    "excluded/everything",
    torch.add,
    X,
    X,
    options={"torch_executed_ops": {ADD}},
    segments=0,
    in_pytorch=["add"],
)
add("excluded/absent-op", diamond, X, X, options={"torch_executed_ops": {ADD}}, segments=1)
add(
    "excluded/op-with-two-results",
    lambda x: torch.mul(*(x + 1).split(4, dim=1)),
    X,
    options={"torch_executed_ops": {"torch.ops.aten.split.Tensor"}},
    segments=2,
    in_pytorch=["split"],
)
add(
    "int32-around-add",
    lambda x, y: torch.mean(2 * ((x - y) - 3 * x + y).to(torch.float32), -1),
    *[Random(4, 8, dtype=torch.int32)] * 2,
    options={"torch_executed_ops": {ADD}},
    segments=2,
    in_pytorch=["add"],
    accelerated=["sub", "mul", "mean"],
)
add(
    "int64-after-add",
    lambda x, y: torch.abs(x + y),
    *[Random(4, 8, dtype=torch.int64)] * 2,
    options={"torch_executed_ops": {ADD}},
    segments=1,
    in_pytorch=["add"],
    accelerated=["abs"],
)

MODULES = {
    "class-name": (["torch.nn.modules.activation.GELU"], ["gelu"], 2),
    "class": ([Block], ["linear", "sigmoid"], 2),
    "two-classes": ([nn.Linear, nn.GELU], ["linear", "gelu"], 3),
}
for name, (modules, ops, segments) in MODULES.items():
    options = {"torch_executed_modules": modules}
    add(f"module-by-{name}", Net(Outer), X, options=options, segments=segments, in_pytorch=ops)

add(
    "full-compilation-ignores-block-size",
    torch.mul,
    X,
    X,
    options={"require_full_compilation": True, "min_block_size": 5},
    segments=1,
)
add(
    "float64-island",
    lambda x: ((x * 2).double().exp().float() - x).relu(),
    X,
    options={},
    segments=2,
    in_pytorch=["exp"],
    may_fall_back=True,
)

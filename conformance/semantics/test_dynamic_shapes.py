"""One compilation serves a range of shapes. Each case runs at the range's min, opt and max."""

import torch
import torch.nn.functional as F
from torch import nn

from refcompiler.testing.cases import Cases, Dynamic, Guarded, Net, Random

from ..common import quick_if

cases = Cases("dynamic", one_frontend=True)
BATCH, LENGTH, OTHER = Dynamic(1, 3, 8), Dynamic(4, 7, 20), Dynamic(2, 5, 9)


def steps(x, dim=1):
    return torch.arange(x.shape[dim], device=x.device)


def assign(x):
    x[:, 0] = x[:, -1] * 2
    return x


ON_ONE_TENSOR = {
    "pointwise": lambda x: (x * 2 + 1).relu(),
    "copy-then-reshape": lambda x: x.clone().flatten(1),
    "chunk": lambda x: torch.mul(*x.chunk(2, dim=2)).flip(0),
    "assign": lambda x: assign(x.clone()),
    "flatten": lambda x: (-x).flatten(0, 1),
    "reshape-by-sizes": lambda x: x.reshape(x.shape[0], x.shape[1], 2, 3).sum(2),
    "transpose-reshape": lambda x: x.transpose(0, 1).reshape(x.shape[1], -1) + 1,
    "mean": lambda x: x.mean(dim=1),
    "softmax": lambda x: x.softmax(dim=1),
    "cumsum": lambda x: x.cumsum(dim=1),
    "slice": lambda x: x[:, 1:-1] * 2,
    "slice-from-end": lambda x: x[:, -2:] * 2,
    "slice-with-step": lambda x: x[:, ::2] * 2,
    "last": lambda x: x[:, -1] * 2,
    "flip": lambda x: x.flip(1),
    "cat": lambda x: torch.cat([x, x[:, :1], -x], dim=1),
    "pad": lambda x: F.pad(x, (0, 0, 2, 1)),
    "repeat": lambda x: x.repeat(2, 1, 1),
    "expand": lambda x: x[:1, :1].expand_as(x) + x,
    "arange": lambda x: x + steps(x)[:, None],
    "ones": lambda x: x.new_ones(x.shape[0], 2) * x[:, 0, :2],
    "causal-mask": lambda x: (x @ x.mT).masked_fill(steps(x) > steps(x)[:, None], 0),
    "size-as-factor": lambda x: x * x.shape[1] - x.shape[0],
    "size-in-a-root": lambda x: x / x.shape[1] ** 0.5,
    "size-as-output": lambda x: (x + 1, x.shape[0] * x.shape[1]),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "index-by-arange": lambda x: (x + 1).index_select(1, steps(x).flip(0)),
}
for name, function in ON_ONE_TENSOR.items():
    for dtype in (torch.float32, torch.float16):
        tier = quick_if(name in ("flatten", "arange")) if dtype == torch.float32 else "full"
        cases.add(
            f"{name}/{dtype}",
            function,
            Random(BATCH, LENGTH, 6, dtype=dtype),
            segments=1,
            tier=tier,
        )


def places(x):
    return steps(x).flip(0)[None, :, None].expand_as(x)


ON_A_SEQUENCE = {
    "argmax": lambda x: (x.argmax(1), x.argmin(), x.max(0)),
    "variance": lambda x: (x.var(1), x.std((0, 1), correction=0)),
    "prod": lambda x: x.prod(1),
    "topk": lambda x: x.topk(3, dim=1),
    "sort": lambda x: x.sort(dim=1, stable=True),
    "remainder": lambda x: (x % 0.3, steps(x) % x.shape[0]),
    "gather": lambda x: x.gather(1, places(x)),
    "scatter": lambda x: x.scatter(1, places(x), -x),
    "scatter_add": lambda x: x.scatter_add(1, places(x) // 2, x),
    "index_put": lambda x: torch.ops.aten.index_put(x, [None, steps(x).flip(0)], x * 2),
    "index_add": lambda x: x.index_add(1, steps(x) // 3, x),
    "constant-logic": lambda x: ((x > 0) & False, (x > 0) | True, steps(x) & 5),
    "size-halved": lambda x: x * (x.shape[1] / 2),
    "diagonal": lambda x: (x @ x.mT).diagonal(0, 1, 2) * 2,
    "roll": lambda x: x.roll(1, 2) + x,
    "reflect": lambda x: F.pad(x.mT, (2, 3), "reflect"),
    "group_norm": lambda x: F.group_norm(x.mT, 2),
    "rms_norm": lambda x: F.rms_norm(x, [6]),
    "einsum": lambda x: torch.einsum("bid,bjd->bij", x, x),
    "triu": lambda x: (x @ x.mT).triu(1),
    "one_hot": lambda x: F.one_hot(steps(x) % 4, 4) * 2,
}
for name, function in ON_A_SEQUENCE.items():
    cases.add(f"{name}/float32", function, Random(BATCH, LENGTH, 6), segments=1)

ON_AN_IMAGE = {
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "shrink": lambda x: F.interpolate(x, scale_factor=0.5, mode="bilinear"),
    "nearest-to-size": lambda x: F.interpolate(x, (7, 30)),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "bilinear-back": lambda x: F.interpolate(x[..., :4, :3], x.shape[2:], mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, (5, 6), mode="bicubic", align_corners=True),
    "max_pool-ceil": lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True),
    "max_pool-indices": lambda x: F.max_pool2d(x, 2, return_indices=True),
    "avg_pool-ceil": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "adaptive_avg_pool": lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
    "deconvolution": Net(lambda: nn.ConvTranspose2d(2, 3, 3, 2, 1, 1)),
    "grid_sample": lambda x: F.grid_sample(x, x.movedim(1, -1), align_corners=False),
}
for name, function in ON_AN_IMAGE.items():
    image = Random(2, 2, Guarded(8, 12, 21), Guarded(9, 10, 16))
    is_slow = name in ("grid_sample", "bicubic", "bilinear-back", "shrink", "max_pool-indices")
    tier = "full" if is_slow else "standard"
    cases.add(f"image/{name}", function, image, segments=1, tier=tier, one_frontend=False)

cases.add("opt-of-one", torch.sin, Random(Dynamic(1, 1, 4), 8), segments=1, tier="quick")
cases.add("range-of-two", torch.sin, Random(Dynamic(1, 2, 3), 8), segments=1)
cases.add(
    "slice-by-size", lambda x: x[: x.shape[0] // 2] * 2, Random(Guarded(4, 9, 20), 3), segments=1
)
cases.add(
    "size-times-a-long-fraction",
    lambda x: (x + 1)[: torch.sym_int(x.shape[0] * 0.3)] * 2,
    Random(Guarded(10, 14, 30), 3),
    may_fall_back=True,
)
cases.add("tied", torch.add, Random(BATCH, 8), Random(BATCH, 8), segments=1)
cases.add("broadcast", torch.mul, Random(LENGTH, 1), Random(1, OTHER), segments=1)
cases.add("inner-dimension", torch.matmul, Random(4, LENGTH), Random(LENGTH, 5), segments=1)
cases.add("static-beside-dynamic", torch.add, Random(BATCH, 8), Random(8), segments=1)
cases.add("keyword", lambda x, *, y: x - y, Random(BATCH, 8), kwargs={"y": Random(BATCH, 1)})
cases.add("nested", lambda xs: xs[0] * xs[1]["y"], [Random(BATCH, 8), {"y": Random(8)}])
cases.add(
    "equal-examples-are-not-tied",
    lambda x, y: torch.cat([x, y]).softmax(0),
    Random(Dynamic(2, 4, 9), 3),
    Random(Dynamic(3, 4, 6), 3),
    segments=1,
    tier="quick",
)
cases.add(
    "multiple-of-four",
    lambda x: x.reshape(-1, 4).sum(1),
    Random(Guarded(8, 12, 32)),
    segments=1,
)
cases.add(
    "embedding",
    Net(lambda: nn.Embedding(10, 4)),
    Random(BATCH, LENGTH, dtype=torch.int64, within=(0, 10)),
    segments=1,
)
cases.add(
    "image-size",
    Net(lambda: nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1))),
    Random(BATCH, 3, Guarded(8, 12, 21), Guarded(9, 10, 30)),
    segments=1,
)

ACROSS_PYTORCH = {
    "shape": lambda x: (x * 2).tanh().reshape(x.shape[0], -1) + 1,
    "size-that-no-tensor-has": lambda x: x.sum(0).tanh() * x.shape[0] + 1,
    "product-of-sizes": lambda x: (x * 2).flatten().tanh().reshape(x.shape) + 1,
}
for name, function in ACROSS_PYTORCH.items():
    for partitioner in ("fast", "global"):
        cases.add(
            f"across-pytorch/{name}/{partitioner}",
            function,
            Random(BATCH, LENGTH, 6),
            options={
                "torch_executed_ops": {"torch.ops.aten.tanh.default"},
                "use_fast_partitioner": partitioner == "fast",
            },
            segments=2,
            in_pytorch=["tanh"],
            tier=quick_if(name == "size-that-no-tensor-has" and partitioner == "fast"),
        )

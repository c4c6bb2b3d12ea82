"""Each optional argument of a common op, on inputs where ignoring it changes the result."""

import torch
import torch.nn.functional as F

from refcompiler.testing.cases import Cases, Random

from ..common import INF, NAN

cases = Cases("arguments", one_frontend=True)


def family(table, *inputs):
    for name, function in table.items():
        cases.add(name, function, *inputs)


family(
    {
        "sub": lambda x, y: (x.sub(y, alpha=3), torch.rsub(x, y, alpha=-2), x.sub(2, alpha=0.5)),
        "add-in-place": lambda x, y: ((-x).add_(y, alpha=3), (-x).sub_(y, alpha=2)),
        "addcmul": lambda x, y: (x.addcmul(x, y, value=-2), x.addcdiv(x, y.abs() + 1, value=3)),
        "baddbmm": lambda x, y: torch.baddbmm(
            x[:1, :6], x.view(2, 3, 8), y.T[None].expand(2, 8, 6), beta=-2, alpha=0.3
        ),
        "addmv": lambda x, y: torch.addmv(x[:, 0], x, y[0], beta=3, alpha=-0.5),
        "addmm-ignores-nan": lambda x, y: torch.addmm(x[:, :6] * NAN, x, y.T, beta=0),
        "lerp": lambda x, y: (x.lerp(y, 0.3), x.lerp(y, 1.7), x.lerp(y, y * x)),
        "clamp": lambda x, y: (x.clamp(min=0), x.clamp(max=0), x.clamp(1, -1), x.clamp(y, y + 1)),
        "elu": lambda x, y: (F.elu(x, 0.3), F.celu(x, 2.0), F.selu(x)),
        "softplus": lambda x, y: (F.softplus(x, 3), F.softplus(x, 1, 0.5)),
        "hardtanh": lambda x, y: (F.hardtanh(x, -0.3, 0.7), F.threshold(x, 0.2, -5)),
        "softshrink": lambda x, y: (F.softshrink(x, 0.9), F.hardshrink(x, 0.1)),
        "leaky_relu": lambda x, y: (F.leaky_relu(x), F.leaky_relu(x, -2), F.prelu(x, y[0])),
        "glu": lambda x, y: (F.glu(x, 0), F.glu(x)),
        "logit": lambda x, y: x.logit(0.2),
        "isclose": lambda x, y: (x.isclose(y, 0.7, 0), x.isclose(y, 0, 0.7)),
        "dropout": lambda x, y: F.dropout(x, 0.4, training=False) + y,
        "var": lambda x, y: (
            x.var(),
            x.var(0, unbiased=False),
            x.var(1, correction=2, keepdim=True),
        ),
        "std": lambda x, y: (
            x.std(),
            x.std(0, unbiased=False),
            x.std(1, correction=2, keepdim=True),
        ),
        "var_mean": lambda x, y: (torch.var_mean(x, 1), torch.std_mean(x, 0, correction=0)),
        "norm": lambda x, y: [x.norm(p, dim=1) for p in (1, 2, 3, INF, -INF)],
        "normalize": lambda x, y: (F.normalize(x, 1, 0), F.normalize(x * 1e-3, eps=0.1)),
        "cosine_similarity": lambda x, y: F.cosine_similarity(x * 1e-3, y, 0, eps=0.1),
        "softmax": lambda x, y: (x.softmax(0), x.log_softmax(0), x.logsumexp(0, True)),
        "cumsum": lambda x, y: (x.cumsum(0), x.cumprod(0), x.cumprod(-1)),
        "argmax": lambda x, y: (x.argmax(), x.argmax(0, True), x.argmin(0), x.argmin(-1, True)),
        "topk": lambda x, y: (x.topk(2, 0), x.topk(3, largest=False), x.kthvalue(2, 0, True)),
        "sort": lambda x, y: (x.sort(0), x.sort(descending=True), x.argsort(0, True)),
        "median": lambda x, y: (x.median(), x.median(0)),
        "tril": lambda x, y: (x.tril(-2), x.triu(3), x.triu(-1), x.diagonal(2) * 2, x[0].diag(-1)),
        "roll": lambda x, y: (x.roll(3), x.roll(-2, 1), x.roll((1, 11), (0, 1)), x.rot90(3) * 2),
        "repeat_interleave": lambda x, y: (x.repeat_interleave(2, 1), x.tile(2)),
        "arange": lambda x, y: x * torch.arange(5, -19, -3, device=x.device),
        "linspace": lambda x, y: x * torch.linspace(-1, 2, 8, device=x.device),
        "mse_loss": lambda x, y: [F.mse_loss(x, y, reduction=how) for how in ("sum", "mean")],
    },
    Random(6, 8),
    Random(6, 8),
)
cases.add("round", lambda x: (x * 100).round(decimals=-1), torch.arange(-8, 9) / 7)

# Whole numbers in both signs, so that ties abound and every way of rounding differs.
DIVIDENDS, DIVISORS = torch.arange(-7, 8)[:, None], torch.tensor([-3, -2, 2, 3])
DIVISIONS = {
    "floor_divide": lambda x, y: (x // y, x // -2, 7 // y, torch.floor_divide(x, y)),
    "div": lambda x, y: [
        x.div(by, rounding_mode=how) for by in (y, -2) for how in ("floor", "trunc")
    ],
    "remainder": lambda x, y: (x % y, x % -3, 7 % y, torch.remainder(x, y)),
    "fmod": lambda x, y: (x.fmod(y), x.fmod(-3)),
}
for name, function in DIVISIONS.items():
    for dtype in (torch.float32, torch.int32):
        cases.add(f"{name}/{dtype}", function, DIVIDENDS.to(dtype), DIVISORS.to(dtype))
family(
    {
        "argmax-ties": lambda x: (x.argmax(1), x.argmin(1), x.max(1), x.min(0)),
        "sort-ties": lambda x: (x.sort(stable=True), x.argsort(descending=True, stable=True)),
        "searchsorted": lambda x: [
            torch.searchsorted(x[0].sort().values, x, right=right) for right in (False, True)
        ],
    },
    Random(4, 40, within=(-2, 2), then=torch.round),
)

# The variance is near the default eps, so that its value and its place in the formula both show.
family(
    {
        "layer_norm": lambda x, w: [
            F.layer_norm(x, [6], w, -w, eps) for eps in (1e-5, 1e-12, 1e-3)
        ],
        "rms_norm": lambda x, w: [F.rms_norm(x, [6], w, eps) for eps in (None, 1e-5, 1e-3)],
        "group_norm": lambda x, w: [F.group_norm(x, 2, w, -w, eps) for eps in (1e-5, 1e-3)],
        "instance_norm": lambda x, w: [F.instance_norm(x, eps=eps) for eps in (1e-5, 1e-3)],
        "batch_norm": lambda x, w: [
            F.batch_norm(x, w * 1e-3, w * w * 1e-5, w, -w, eps=eps) for eps in (1e-5, 1e-3)
        ],
    },
    Random(2, 6, 6, within=(-5e-3, 5e-3)),
    Random(6),
)

family(
    {
        "avg_pool1d": lambda x: F.avg_pool1d(x[0], 4, 3, 2, True, False),
        "avg_pool2d": lambda x: F.avg_pool2d(x, (3, 2), (1, 2), divisor_override=5),
        "avg_pool3d": lambda x: F.avg_pool3d(x, (1, 3, 3), 2, (0, 1, 1), True, False),
        "max_pool1d": lambda x: F.max_pool1d(x[0], 3, 2, 1, 2, True),
        "max_pool2d": lambda x: (F.max_pool2d(x, 2, 1, 0, (2, 3)), F.max_pool2d(-x.abs(), 3, 1, 1)),
        "max_pool3d": lambda x: F.max_pool3d(x, 2, 2, 1, (1, 2, 2), True),
        "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(x, (3, 5)),
        "pad": lambda x: [
            F.pad(x, (1, 3, 2, 0), how) for how in ("reflect", "replicate", "circular")
        ],
        "unfold": lambda x: F.unfold(x, (2, 3), (2, 1), (1, 0), (1, 2)),
        "pixel_shuffle": lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[:, :, 1:], 2)),
        "interpolate-nearest": lambda x: [
            F.interpolate(x, (11, 5), mode=mode) for mode in ("nearest", "nearest-exact")
        ],
        **{
            f"interpolate-{mode}": lambda x, mode=mode, keep=keep: [
                F.interpolate(x[keep], scale_factor=1.7, mode=mode, align_corners=corners)
                for corners in (False, True)
            ]
            for mode, keep in {
                "linear": 0,
                "bilinear": ...,
                "bicubic": ...,
                "trilinear": None,
            }.items()
        },
        "interpolate-antialias": lambda x: F.interpolate(x, 3, mode="bilinear", antialias=True),
        "attention-wider-values": lambda x: F.scaled_dot_product_attention(
            x[..., :4], -x[..., 4:], x
        ),
        "grid_sample": lambda x: [
            F.grid_sample(x, x[:, :2].movedim(1, -1), "bilinear", padding, corners)
            for padding, corners in (("zeros", True), ("border", False))
        ],
    },
    Random(1, 4, 7, 8),
)
family(
    {
        "conv1d": lambda x, w: F.conv1d(x.flatten(2), w[..., 0], w[:, 0, 0, 0], 2, 3, 2, 2),
        "conv3d": lambda x, w: F.conv3d(x[:, :, None], w[:, :, None], None, 2, (0, 1, 2), 2, 2),
        "conv2d-same-and-even": lambda x, w: F.conv2d(x, w[..., :2], padding="same", groups=2),
    },
    Random(1, 4, 7, 8),
    Random(4, 2, 3, 3),
)

REPEATED = torch.tensor([2, 0, 2, 2, 4])
family(
    {
        "index_add": lambda x, i: x.index_add(0, i, x * x, alpha=-2),
        "negative-indices": lambda x, i: x[i - 4],
        "index_put": lambda x, i: x.index_put((i - 5,), x * x, accumulate=True),
        "scatter_add": lambda x, i: x.scatter_add(0, i[:, None].expand(5, 3), x * x),
        "scatter_reduce": lambda x, i: [
            x.scatter_reduce(0, i[:, None].expand(5, 5), -x, how, include_self=own)
            for how, own in (("sum", False), ("mean", True), ("amin", False))
        ],
        "embedding": lambda x, i: F.embedding(i, x, padding_idx=2),
        "cross_entropy": lambda x, i: (
            F.cross_entropy(x, i, x[0].abs(), ignore_index=0),
            F.cross_entropy(x, i, reduction="sum", label_smoothing=0.2),
        ),
    },
    Random(5, 5),
    REPEATED,
)

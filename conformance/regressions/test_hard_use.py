"""Programs from the edge of what PyTorch can capture, on which compilers have tripped."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

from refcompiler.testing.cases import Cases, Dynamic, Guarded, Net, Random
from refcompiler.testing.contracts import Contract

X = Random(4, 4)

transforms = Cases("transforms")
transforms.add("grad", lambda x: x - 0.1 * torch.func.grad(lambda z: (z**3).sum())(x), X)
transforms.add("vmap", torch.func.vmap(lambda row: row.outer(row).sum(0) * row.amax()), X)
transforms.add("jvp", lambda x, y: torch.func.jvp(torch.sin, (x,), (y,))[1], X, X)


class BiasedAttention(nn.Module):
    def __init__(self, is_flex):
        super().__init__()
        self.is_flex = is_flex

    def forward(self, x):
        if self.is_flex:
            return flex_attention(x, x, x, lambda score, b, h, q, k: score + (q - k) / 8)
        places = torch.arange(x.shape[2], device=x.device)
        return F.scaled_dot_product_attention(x, x, x, ((places[:, None] - places) / 8).to(x.dtype))


class FlexAttention(Contract):
    """The oracle cannot run `flex_attention` itself, so the reference is its formula."""

    area = "transforms"
    requirement = "7.1"

    def test_flex_attention(self):
        x = torch.randn(1, 2, 8, 32, device=self.device)
        self.assert_agrees(self.compile(BiasedAttention(True), x), BiasedAttention(False), x)


def row_masked_with_the_least_float(q, k, v):
    mask = torch.zeros(16, 16, dtype=q.dtype, device=q.device)
    mask[0] = torch.finfo(q.dtype).min
    return F.scaled_dot_product_attention(q.abs() * 4, k.abs() * -4, v, mask).isfinite()


def shifted_tail(x):
    y = x.clone()
    y[-3:].add_(1)
    return y


class LastToken(nn.Linear):
    def forward(self, x):
        return super().forward((x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt())[:, -1:])


edges = Cases("edges")
HEADS = Random(1, 2, 16, 16, dtype=torch.float16)
edges.add("row-masked-with-the-least-float", row_masked_with_the_least_float, HEADS, HEADS, HEADS)
for start in (2**29, 1_790_000_000_000):
    edges.add(
        f"integer-argument/{start}",
        lambda x, n: x + n,
        whole := Random(3, dtype=torch.int64),
        start,
        more=[(whole, start + 1), (whole, start + 2)],
        recompiles=True,
        may_fall_back=True,
    )
edges.add("dynamic-write-to-a-tail", shifted_tail, Random(Guarded(4, 6, 9), 4))
edges.add("dynamic-last-token", Net(lambda: LastToken(16, 8)), Random(1, Dynamic(2, 9, 32), 16))
edges.add("dynamic-group-norm", Net(lambda: nn.GroupNorm(4, 8)), Random(Dynamic(2, 3, 4), 8, 4, 4))
edges.add(
    "dynamic-padding-to-a-multiple",
    lambda x: F.pad(x, (0, -x.shape[1] % 4)).view(2, -1, 4).sum(1),
    Random(2, Guarded(6, 11, 30)),
)

"""Layers with weights agree with eager, in each float dtype."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from refcompiler.testing.cases import Cases, Net, Random

from ..common import FLOATS, INF, quick_if

cases = Cases("layers", one_frontend=True)


def conv_norm(dimensions, **arguments):
    conv, norm = (getattr(nn, f"{kind}{dimensions}d") for kind in ("Conv", "BatchNorm"))
    return nn.Sequential(conv(4, 6, 3, **arguments), norm(6), nn.ReLU(inplace=True))


class ReadsBeforeNorm(nn.Module):
    """The norm cannot be folded away, since the convolution has another reader."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)

    def forward(self, x):
        x = self.conv(x)
        return self.norm(x) + x


class SharedConvolution(ReadsBeforeNorm):
    """Folding the norm into one use of the convolution's weights must not change the other use."""

    def forward(self, x):
        return self.conv(self.norm(self.conv(x)))


IMAGE = (2, 4, 11, 12)
LAYERS = {
    "linear": (partial(nn.Linear, 24, 10), (2, 5, 24)),
    "linear-vector": (partial(nn.Linear, 24, 10, bias=False), (24,)),
    "conv1d": (partial(nn.Conv1d, 4, 6, 3, stride=2, padding=1), (2, 4, 17)),
    "conv2d": (partial(nn.Conv2d, 4, 8, 3, padding=1), IMAGE),
    "conv2d-uneven": (partial(nn.Conv2d, 4, 8, (3, 2), (2, 1), (0, 2), (1, 3), bias=False), IMAGE),
    "conv2d-same": (partial(nn.Conv2d, 4, 8, 3, padding="same"), IMAGE),
    "conv2d-groups": (partial(nn.Conv2d, 4, 8, 3, groups=2), IMAGE),
    "conv2d-depthwise": (partial(nn.Conv2d, 4, 4, 5, 2, 2, groups=4), IMAGE),
    "conv2d-unbatched": (partial(nn.Conv2d, 4, 8, 3), IMAGE[1:]),
    "conv2d-stem": (partial(nn.Conv2d, 3, 16, 7, 2, 3), (2, 3, 21, 18)),
    "conv2d-stem-uneven": (
        partial(nn.Conv2d, 2, 8, (4, 5), (5, 2), (3, 1), (2, 3)),
        (2, 2, 19, 23),
    ),
    "conv2d-patches": (partial(nn.Conv2d, 3, 16, 4, 4), (2, 3, 17, 14)),
    "conv2d-long-stride": (partial(nn.Conv2d, 48, 64, (16, 1), (16, 1)), (2, 48, 64, 14)),
    "conv1d-long-stride": (partial(nn.Conv1d, 16, 32, 12, 10, 3, groups=2), (2, 16, 95)),
    "conv3d": (partial(nn.Conv3d, 4, 6, 2), (2, 4, 5, 6, 7)),
    "conv1d-norm": (partial(conv_norm, 1), (2, 4, 17)),
    "conv2d-norm": (partial(conv_norm, 2, bias=False), IMAGE),
    "conv2d-read-before-norm": (ReadsBeforeNorm, IMAGE),
    "conv2d-shared": (SharedConvolution, IMAGE),
    "batch_norm": (partial(nn.BatchNorm1d, 4, affine=False), (6, 4)),
    "layer_norm": (partial(nn.LayerNorm, 24), (2, 5, 24)),
    "layer_norm-plain": (partial(nn.LayerNorm, (5, 24), 0.1, False), (2, 5, 24)),
    "max_pool": (partial(nn.MaxPool2d, 3, 2, 1), IMAGE),
    "avg_pool": (partial(nn.AvgPool2d, 3, 2, 1), IMAGE),
    "avg_pool-without-padding": (partial(nn.AvgPool2d, 3, 2, 1, count_include_pad=False), IMAGE),
    "global_pool": (partial(nn.AdaptiveAvgPool2d, 1), IMAGE),
    "adaptive_pool": (partial(nn.AdaptiveAvgPool2d, (11, 4)), IMAGE),
    "deconv1d": (partial(nn.ConvTranspose1d, 4, 6, 4, 2, 1), (2, 4, 9)),
    "deconv2d": (partial(nn.ConvTranspose2d, 4, 6, 3, 2, 1, 1, groups=2), IMAGE),
    "deconv2d-dilated": (partial(nn.ConvTranspose2d, 4, 6, 2, 3, 0, 2, dilation=2), IMAGE),
    "deconv3d": (partial(nn.ConvTranspose3d, 4, 2, 2, 2), (2, 4, 3, 4, 5)),
    "group_norm": (partial(nn.GroupNorm, 2, 4), IMAGE),
    "instance_norm": (partial(nn.InstanceNorm2d, 4, affine=True), IMAGE),
    "rms_norm": (partial(nn.RMSNorm, 24, 1e-6), (2, 5, 24)),
    "max_pool-ceil": (partial(nn.MaxPool2d, 3, 2, ceil_mode=True), IMAGE),
    "avg_pool-ceil": (partial(nn.AvgPool2d, 3, 2, 1, ceil_mode=True), IMAGE),
    "upsample": (partial(nn.Upsample, scale_factor=(2, 4)), IMAGE),
    "upsample-3d": (partial(nn.Upsample, scale_factor=2), (2, 2, 3, 4, 5)),
    "upsample-bilinear": (partial(nn.UpsamplingBilinear2d, scale_factor=1.5), IMAGE),
    "lstm": (partial(nn.LSTM, 6, 8, proj_size=4, bidirectional=True), (3, 2, 6)),
    "gru": (partial(nn.GRU, 6, 8, 2, bias=False, batch_first=True), (2, 3, 6)),
    "rnn": (partial(nn.RNN, 6, 8, nonlinearity="relu"), (3, 6)),
    "lstm-cell": (partial(nn.LSTMCell, 6, 8), (2, 6)),
    "encoder_layer": (partial(nn.TransformerEncoderLayer, 16, 2, 32, batch_first=True), (2, 5, 16)),
}
for name, (build, shape) in LAYERS.items():
    for dtype in FLOATS:
        is_basic = name in ("linear", "conv2d-norm", "layer_norm")
        tier = quick_if(is_basic and dtype == torch.float16)
        # The area `combinations` has the usual layers in float16.
        if dtype != torch.float32 and not (is_basic or (name, dtype) == ("conv2d", torch.float16)):
            tier = "full"
        cases.add(
            f"{name}/{dtype}", Net(build, dtype), Random(*shape, dtype=dtype), segments=1, tier=tier
        )


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(
            16, 2, 32, activation="gelu", batch_first=True, norm_first=True
        )

    def forward(self, x, padding):
        attended, weights = self.layer.self_attn(x, x, x, key_padding_mask=padding)
        return self.layer(x, src_key_padding_mask=padding), attended, weights


PADDING = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
cases.add("encoder_layer-with-padding", Net(Masked), Random(2, 5, 16), PADDING, segments=1)

attend = F.scaled_dot_product_attention
ATTENTION = {
    "plain": lambda q, k, v, mask: attend(q, k, v),
    "scaled": lambda q, k, v, mask: attend(q, k, v, scale=0.1),
    "causal": lambda q, k, v, mask: attend(q, k, v, is_causal=True),
    "bool-mask": lambda q, k, v, mask: attend(
        q, k, v, mask | (torch.arange(16, device=q.device) < 1)
    ),
    "float-mask": lambda q, k, v, mask: attend(q, k, v, mask.to(q.dtype) * -3),
    "grouped-heads": lambda q, k, v, mask: attend(q, k[:, :2], v[:, :2], enable_gqa=True),
}
for name, function in ATTENTION.items():
    for dtype in FLOATS:
        query, key = Random(2, 4, 8, 16, dtype=dtype), Random(2, 4, 16, 16, dtype=dtype)
        mask = Random(2, 1, 8, 16, dtype=torch.bool)
        tier = quick_if(name == "bool-mask" and dtype == torch.float16)
        cases.add(
            f"attention-{name}/{dtype}", function, query, key, key, mask, segments=1, tier=tier
        )

KEEP = torch.tensor([[True, False, True, True], [False] * 4, [True] * 4, [False, True] * 2])
for name, mask in {"bool": KEEP, "float": torch.where(KEEP, 0, -INF)}.items():
    cases.add(f"attention-{name}-mask-hides-a-row", attend, *[Random(1, 2, 4, 8)] * 3, mask)

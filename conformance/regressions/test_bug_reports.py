"""Each case probes for the kind of fault in a public bug report. None is the reporter's code."""

import torch
import torch.nn.functional as F
from torch import nn

from refcompiler.testing.cases import Cases, Dynamic, Net, Random

cases = Cases("bug-reports", one_frontend=True)


def add(name, report, model, *args, **fields):
    cases.add(name, model, *args, link=f"https://github.com/pytorch/{report}", **fields)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("temperature", torch.tensor(3.0))

    def forward(self, scores, values):
        return (scores / self.temperature) @ values


class HandWrittenNorm(nn.Linear):
    def forward(self, x):
        return super().forward(x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt())


class NeedsItsBatchSize(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(2, 3, 3), nn.Linear(12, 5)

    def forward(self, x):
        return self.head(self.conv(x).tanh().reshape(x.shape[0], 12))


def rectified_if_asked(x, *, shift, gain, rectify=False):
    return (x * gain - shift).relu() if rectify else x * gain - shift


def assigns_into_input(x):
    x[:, 1, -1] = -2.0
    return x.sum(1)


add(
    "int_true_divide",
    "TensorRT/pull/1957",
    torch.div,
    torch.tensor([1, 7, -9, 10], dtype=torch.int32),
    torch.tensor([4, 2, 4, -3], dtype=torch.int32),
)
add(
    "remainder_of_large_int64",
    "TensorRT/issues/3230",
    lambda keys: keys % 100_003,
    torch.tensor([2**62 + 12_345, -(2**61) - 77, 2**53 + 1, 2**31 + 5, -1, 100_002]),
)
add(
    "half_over_zero_dim_float",
    "TensorRT/pull/3713",
    Net(Tempered),
    Random(2, 4, 8, dtype=torch.float16),
    Random(2, 8, 4, dtype=torch.float16),
)
add(
    "double_in_double_out",
    "TensorRT/issues/4623",
    lambda x: x.tanh() * 3 - x,
    Random(3, 5, dtype=torch.float64),
    options={"truncate_double": True},
)
add(
    "uint8_image_output",
    "TensorRT/issues/3247",
    lambda x: (x * 128 + 128).clamp(0, 255).to(torch.uint8),
    # Multiples of 1/256 keep the arithmetic exact, so that only the cast is tested.
    Random(1, 3, 4, 4, within=(-300, 300), then=lambda x: x.round() / 256),
)
add(
    "bool_mask_selects_rows",
    "TensorRT/issues/2024",
    lambda boxes, scores: boxes[scores > 0.5] * 2,
    Random(5, 4),
    torch.tensor([0.1, 0.2, 0.9, 0.3, 0.8]),
    more=[(Random(5, 4), torch.tensor([0.9, 0.7, 0.1, 0.6, 0.8])), (Random(5, 4), torch.zeros(5))],
    may_fall_back=True,  # the shape depends on the data
)
add(
    "negative_padding_crops",
    "TensorRT/issues/2079",
    lambda x: F.pad(x, (-1, 2, 1, -3), value=0.5),
    Random(1, 2, 7, 6),
)
add(
    "cat_with_empty_cache",
    "TensorRT/pull/3866",
    lambda past, x: (torch.cat([past, x], 2) * 2, torch.cat([x.new_zeros(0), x], -2) + 1),
    Random(1, 2, 0, 4),
    Random(1, 2, 3, 4),
)
add(
    "adaptive_pool_grows",
    "TensorRT/issues/2442",
    lambda x: F.adaptive_avg_pool2d(x, (5, 4)),
    Random(1, 4, 2, 3),
)
add(
    "grid_sample_border",
    "TensorRT/issues/3674",
    lambda image, grid: F.grid_sample(image, grid, padding_mode="border", align_corners=True),
    Random(2, 2, 6, 9),
    Random(2, 4, 5, 2, within=(-1.5, 1.5)),
)
HEADS = Random(2, 2, 4, 16), Random(2, 2, 6, 16), Random(2, 2, 6, 16)
KEEP = torch.arange(6) < torch.tensor([[6], [2]])
add(
    "attention_bool_padding_mask",
    "TensorRT/pull/4354",
    lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v, keep[:, None, None]),
    *HEADS,
    KEEP,
    more=[(*HEADS, KEEP.flip(0, 1))],
)
add(
    "autocast_square_overflows",
    "TensorRT/issues/4061",
    Net(lambda: HandWrittenNorm(32, 8)),
    Random(4, 32, within=(-400, 400)),  # in range for autocast, but their squares are not
    options={"enable_autocast": True, "autocast_low_precision_type": torch.float16},
    output_dtypes=[torch.float16],
)
add(
    "reshape_with_two_dynamic_dims",
    "TensorRT/issues/2617",
    lambda x: x.reshape(x.shape[0], 2, 3, *x.shape[2:]).sum(2),
    Random(2, 6, Dynamic(2, 5, 12), Dynamic(2, 7, 12)),
    more=[(Random(2, 6, 2, 12),), (Random(2, 6, 12, 3),)],
)
add(
    "split_by_dynamic_sizes",
    "TensorRT/issues/3347",
    lambda text, image: torch.cat([text, image]).softmax(0).split([text.shape[0], image.shape[0]]),
    Random(Dynamic(2, 3, 8), 4),
    Random(Dynamic(2, 5, 10), 4),
    more=[(Random(8, 4), Random(2, 4)), (Random(2, 4), Random(10, 4))],
)
add(
    "dynamic_batch_across_fallback",
    "TensorRT/issues/1113",
    Net(NeedsItsBatchSize),
    Random(Dynamic(1, 4, 8), 2, 4, 4),
    options={"torch_executed_ops": {"torch.ops.aten.tanh.default"}},
    in_pytorch=["tanh"],
    segments=2,
)
add(
    "constant_output_is_fresh",
    "TensorRT/pull/4443",
    lambda x: (x.abs(), torch.ones(3, device=x.device)),
    Random(2, 3),
)
add(
    "bool_and_tensor_kwargs",
    "TensorRT/issues/3377",
    rectified_if_asked,
    Random(3, 4),
    kwargs={"rectify": True, "gain": Random(4), "shift": Random(4)},
)
add("assign_into_input", "TensorRT/issues/2877", assigns_into_input, Random(2, 3, 4))
add(
    "neutral_op_does_not_alias", "pytorch/issues/197893", lambda x: (x * 1.0, x.cos()), Random(2, 6)
)
add(
    "accumulate_repeated_indices",
    "pytorch/issues/61034",
    lambda bins, which, weights: bins.index_put((which,), weights, accumulate=True),
    Random(4),
    torch.tensor([3, 1, 3, 3, 0, 1]),
    Random(6),
)

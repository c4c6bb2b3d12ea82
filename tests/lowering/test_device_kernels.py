"""Ops that name one of PyTorch's kernels become the plain ops, on any device.

Most have no CPU kernel. So each is compared with its definition here, and with itself on a GPU.
"""

import pytest
import torch
import torch.nn.functional as F

import refcompiler
from refcompiler.ir.ops import aten

from ..models import DEVICE, build, needs_gpu, ranged

generator = torch.Generator().manual_seed(0)
X, KERNEL, BIAS, MASK = (
    (torch.randn(shape, generator=generator) / 2).to(DEVICE, torch.float16)
    for shape in ((3, 4, 16, 16), (4, 4, 1, 3), (4,), (1, 4, 8, 16))
)
STATISTICS = [BIAS.float(), -BIAS.float(), BIAS.float() / 2, BIAS.float().exp()]
VISIBLE = torch.ones(8, 16, dtype=torch.bool, device=DEVICE)
WINDOW = {"stride": [2, 1], "padding": [0, 1], "dilation": [1, 2], "groups": 1}
FLAGS = {"benchmark": False, "deterministic": False, "allow_tf32": False}
attention = F.scaled_dot_product_attention


def qkv(x, heads=4):
    return x[:, :, :8], x[:, :heads] * 2, x[:, :heads].cos()


def mask(x):
    return MASK.expand(x.shape[0], -1, -1, -1)


def grid(x):
    return x[:, :2].movedim(1, -1)


# Name: the kernel's call, and its definition.
KERNELS = {
    "flash": (
        lambda x: aten._scaled_dot_product_flash_attention(*qkv(x, 2), 0.0, True, scale=0.5)[0],
        lambda x: attention(*qkv(x, 2), VISIBLE.tril(8), scale=0.5, enable_gqa=True),
    ),
    "efficient": (
        lambda x: aten._scaled_dot_product_efficient_attention(*qkv(x), mask(x), False, 0, True)[0],
        lambda x: attention(*qkv(x), MASK.masked_fill(~VISIBLE.tril(), -torch.inf)),
    ),
    "cudnn": (
        lambda x: aten._scaled_dot_product_cudnn_attention(*qkv(x), None, False, 0.0, True)[0],
        lambda x: attention(*qkv(x), is_causal=True),
    ),
    "grid_sampler": (
        lambda x: aten.cudnn_grid_sampler(x.float(), grid(x).float()),
        lambda x: F.grid_sample(x.float(), grid(x).float(), align_corners=True),
    ),
    "affine_grid": (
        lambda x: aten.cudnn_affine_grid_generator(x[0, :, :2, :3].float(), 4, 1, 5, 6),
        lambda x: F.affine_grid(x[0, :, :2, :3].float(), [4, 1, 5, 6], align_corners=True),
    ),
    "batch_norm": (
        lambda x: aten.cudnn_batch_norm(x, *STATISTICS, False, 0.1, 0.5)[0],
        lambda x: F.batch_norm(x, *STATISTICS[2:], *STATISTICS[:2], eps=0.5),
    ),
    "convolution": (
        lambda x: aten.cudnn_convolution(x, KERNEL, **WINDOW, **FLAGS),
        lambda x: F.conv2d(x, KERNEL, **WINDOW),
    ),
    "transposed": (
        lambda x: aten.cudnn_convolution_transpose(
            x, KERNEL, output_padding=[1, 0], **WINDOW, **FLAGS
        ),
        lambda x: F.conv_transpose2d(x, KERNEL, output_padding=[1, 0], **WINDOW),
    ),
    "convolution_relu": (
        lambda x: aten.cudnn_convolution_relu(x, KERNEL, BIAS, **WINDOW),
        lambda x: F.conv2d(x, KERNEL, BIAS, **WINDOW).relu(),
    ),
    "convolution_add_relu": (
        lambda x: aten.cudnn_convolution_add_relu(x, KERNEL, x, 2, BIAS, [1, 1], [0, 1], [1, 1], 1),
        lambda x: (F.conv2d(x, KERNEL, BIAS, padding=[0, 1]) + 2 * x).relu(),
    ),
}


def assert_close_in_half(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=5e-3, atol=5e-3)


def over_batches(function):
    spec = ranged(1, 2, 4, *X.shape[1:], dtype=X.dtype)
    return build(function, spec, require_full_compilation=True)


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_compiles_to_its_definition_at_a_dynamic_batch(name):
    call, definition = KERNELS[name]
    assert_close_in_half(over_batches(call)(X), definition(X))


@needs_gpu
@pytest.mark.parametrize("name", KERNELS)
def test_the_definition_is_the_kernels(name):
    call, definition = KERNELS[name]
    assert_close_in_half(call(X), definition(X))


@needs_gpu
def test_grid_sample_compiles_where_pytorch_gives_it_to_cudnn():
    sample = KERNELS["grid_sampler"][1]
    assert_close_in_half(over_batches(sample)(X), sample(X))


@pytest.mark.parametrize("results", [1, 2])
def test_the_cpus_flash_attention_is_accelerated_unless_its_logsumexp_is_used(results):
    x, bias = X.cpu(), MASK.cpu()

    def flash(x):
        op = aten._scaled_dot_product_flash_attention_for_cpu
        return op(*qkv(x), 0.0, True, attn_mask=bias, scale=0.5)[:results]

    compiled = build(flash, x)
    assert_close_in_half(compiled(x), flash(x))
    assert len(compiled.summary.fallbacks) == results - 1
    assert ("its auxiliary results are used" in refcompiler.explain(compiled)) == (results == 2)

"""PyTorch's own quantisation ops run in an engine, give eager's numbers, and stay small."""

import math

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers the ops
import torch.nn.functional as F
from torch import nn
from torch.ao.quantization import FakeQuantize, FusedMovingAvgObsFakeQuantize, disable_observer

import refcompiler
from refcompiler.errors import ExportError
from refcompiler.ir import quantized
from refcompiler.runtime import runtime_cache
from refcompiler.runtime.segment import segments_of

from ..models import DEVICE, accelerated_ops, build, needs_gpu, ranged, reloaded

Q = torch.ops.quantized_decomposed
INT8, UINT8, FLOAT8 = (-128, 127, torch.int8), (0, 255, torch.uint8), torch.float8_e4m3fn
# Multiples of 1/8 and scales that are powers of two: many ties, and no rounding in the scaling.
X = (torch.arange(32 * 64, device=DEVICE).reshape(32, 64) * 37 % 1201 - 600) / 8
SCALES = 2.0 ** -(torch.arange(64, device=DEVICE) % 3)
ZEROS = torch.arange(64, device=DEVICE) % 7 - 3
GROUPS = SCALES.reshape(32, 2), ZEROS.reshape(32, 2)
ONE = torch.ones((), device=DEVICE)


def whole(function, *inputs, **options):
    return build(function, *inputs, require_full_compilation=True, **options)


def round_trip(kind, *arguments, after=()):
    def run(x):
        q = getattr(Q, f"quantize_{kind}")(x, *arguments)
        return q, getattr(Q, f"dequantize_{kind}")(q, *arguments, *after)

    return run


def dynamic(choose, kind, bounds, after=()):
    return lambda x: round_trip(kind, *choose(x), *bounds, after=after)(x)


OPS = {
    "int8": round_trip("per_tensor", 0.25, 3, *INT8),
    "uint8": round_trip("per_tensor", 0.25, 100, *UINT8),
    "narrow-range": round_trip("per_tensor", 2.0, 0, -8, 7, torch.int8),
    "int32": round_trip("per_tensor", 0.25, 0, -(2**31), 2**31 - 1, torch.int32),
    "tensor-scale": round_trip("per_tensor", SCALES[1:2].double(), ZEROS[:1], *INT8),
    "rows": round_trip("per_channel", SCALES[:32], ZEROS[:32], 0, *INT8),
    "columns": round_trip("per_channel", SCALES.double(), ZEROS, 1, *INT8),
    "groups": round_trip("per_channel_group", *GROUPS, *INT8, 32, after=[torch.float32]),
    "fake": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.25, 3, 0, 255),
    "fake-tensor": lambda x: torch.fake_quantize_per_tensor_affine(
        x, SCALES[1], ZEROS[0].int(), -128, 127
    ),
    "fake-columns": lambda x: torch.fake_quantize_per_channel_affine(
        x, SCALES, ZEROS.int(), 1, -128, 127
    ),
    "fake-mask": lambda x: torch.ops.aten.fake_quantize_per_tensor_affine_cachemask(
        x, 0.5, 0, -8, 7
    ),
    "strided": lambda x: round_trip("per_tensor", 0.25, 3, *INT8)(x.T)[1].as_strided([9], [5]) + 1,
    "float8": lambda x: (q := x.to(FLOAT8), q.T.float()),
}
# Their scales are not powers of two, so these get values that are far from any tie.
DYNAMIC = {
    "affine": dynamic(
        lambda x: Q.choose_qparams(x, 0, 255, 1e-6, torch.uint8), "per_tensor", UINT8
    ),
    "symmetric": dynamic(
        lambda x: Q.choose_qparams_symmetric(x, -127, 127, 1e-6, torch.int8), "per_tensor", INT8
    ),
    "token": dynamic(
        lambda x: Q.choose_qparams_per_token(x, torch.int8), "per_token", INT8, [torch.float32]
    ),
    "affine-token": dynamic(
        lambda x: Q.choose_qparams_per_token_asymmetric(x, torch.int8),
        "per_token",
        INT8,
        [torch.float32],
    ),
}


@pytest.mark.parametrize("name", OPS)
def test_op_is_exact(name):
    torch.testing.assert_close(whole(OPS[name], X)(X), OPS[name](X), rtol=0, atol=0)


@pytest.mark.parametrize("name", DYNAMIC)
def test_scales_that_are_chosen_on_each_call(name):
    compiled = whole(DYNAMIC[name], ranged(1, 2, 4, 4))
    x = torch.tensor([[-1.0, 0.3, 0.9, 2.1], [0.7, 1.9, 3.0, 5.3], [0, 0, 0, 0]], device=DEVICE)
    torch.testing.assert_close(compiled(x), DYNAMIC[name](x))


def test_float8_overflows_as_eager_does():
    x = torch.tensor([448, 464, 465, -1e6, math.inf, math.nan, 2**-10], device=DEVICE)
    actual = whole(lambda x: x.to(FLOAT8).float(), x)(x)
    torch.testing.assert_close(actual, x.to(FLOAT8).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int8, FLOAT8])
def test_a_scalar_is_rounded_to_8_bits(dtype):
    x = torch.tensor(3.3, device=DEVICE)
    narrow, wide = whole(lambda x: (y := x.to(dtype), y.float() * 2), x)(x)
    assert (narrow.shape, narrow.dtype) == ((), dtype)
    assert narrow.float() == wide / 2 == x.to(dtype).float()


def test_float8_is_bound_as_it_is():
    q = X.to(FLOAT8)
    compiled = whole(lambda q: (q.float() * 2).to(FLOAT8), q)
    [segment] = segments_of(compiled.body).values()
    assert {x.dtype for x in (*segment.bindings.inputs, *segment.bindings.outputs)} == {FLOAT8}
    assert torch.equal(compiled(q).float(), q.float() * 2)


def test_rounding_to_another_float8_stays_in_pytorch():
    compiled = build(lambda x: x.to(torch.float8_e5m2).float() + 1, X)
    assert "cannot compute in torch.float8_e5m2" in refcompiler.explain(compiled)
    assert torch.equal(compiled(X), X.to(torch.float8_e5m2).float() + 1)


def test_integer_product_is_exact_beyond_float32():
    left = torch.randint(100, 128, (24, 2056), dtype=torch.int8, device=DEVICE)
    right = torch.randint(-128, -100, (8, 2056), dtype=torch.int8, device=DEVICE)
    actual = whole(lambda x: torch._int_mm(x, right.T), left)(left)
    assert torch.equal(actual.cpu(), left.cpu().int() @ right.cpu().int().T)
    assert actual.abs().min() > 2**24


def test_an_exact_product_of_any_length_is_declined():
    def product(q):
        return torch._int_mm(q + 1, (q - 1).T)

    spec = refcompiler.Input(
        min_shape=(24, 8), opt_shape=(24, 64), max_shape=(24, 512), dtype=torch.int8
    )
    compiled, q = build(product, spec), torch.full((24, 512), 99, dtype=torch.int8, device=DEVICE)
    assert "needs a fixed number of terms" in refcompiler.explain(compiled)
    assert compiled(q).eq(100 * 98 * 512).all()


@pytest.mark.parametrize("by_row", [False, True])
def test_scaled_mm(by_row):
    if by_row and DEVICE == "cpu" and torch.__version__ < "2.13":
        pytest.skip("eager takes a scale for each row only on CUDA")
    weight, bias = (X / 16).to(FLOAT8), ZEROS[:32].bfloat16()
    scales = (SCALES[:32, None], SCALES[None, 32:]) if by_row else (ONE / 2, ONE / 4)

    def layer(x):
        return torch._scaled_mm(x.to(FLOAT8), weight.T, *scales, bias, out_dtype=torch.bfloat16)

    compiled = whole(layer, X)
    assert "float8_e4m3fn weights, runs in float8_e4m3fn" in refcompiler.explain(compiled)
    torch.testing.assert_close(compiled(X), layer(X))


def test_int8_weight_kernel():
    weight, scales, x = X.to(torch.int8), SCALES[:32].bfloat16(), X.sign().bfloat16()
    compiled = whole(lambda x: torch._weight_int8pack_mm(x, weight, scales), x)
    assert "int8 weights, runs in bfloat16" in refcompiler.explain(compiled)
    assert torch.equal(compiled(x), (x.float() @ weight.float().T * scales).bfloat16())


def static_linear(bounds, zero_point, dtype=torch.int8):
    weight, bias = (X * 1.5).to(dtype), ZEROS[:32].float()

    def layer(x):
        _, x = round_trip("per_tensor", 0.5, zero_point, *bounds)(x)
        restored = Q.dequantize_per_channel(weight, SCALES[:32], None, 0, -128, 127, dtype)
        return F.linear(x, restored, bias)

    return layer


@pytest.mark.parametrize("bounds, zero_point", [(INT8, 0), (INT8, -9), (UINT8, 0), (UINT8, 77)])
def test_linear_between_dequantized_operands_runs_in_int8(bounds, zero_point):
    layer, x = static_linear(bounds, zero_point), X.reshape(2, 16, 64)
    compiled = whole(layer, x)
    assert "int8 weights, runs in int8 in TensorRT" in refcompiler.explain(compiled)
    assert torch.equal(compiled(x), layer(x))


def test_quantized_linear_gives_the_same_in_pytorch():
    layer = static_linear(UINT8, 77)
    compiled = build(layer, X, min_block_size=1000)
    assert "in PyTorch" in compiled.summary.quantized[0]
    assert torch.equal(compiled(X), layer(X))


@pytest.mark.parametrize("groups", [1, 4])
def test_convolution_is_exact_although_tensorrt_has_none_in_int8(groups):
    weight = X.flatten()[: 64 * 9 // groups * 2].reshape(16, -1, 3, 3).to(torch.int8)

    def layer(x):
        _, x = round_trip("per_tensor", 0.3, 90, *UINT8)(x)
        kernel = Q.dequantize_per_channel(weight, SCALES[:16] / 3, ZEROS[:16], 0, *INT8)
        return F.conv2d(x, kernel, ZEROS[:16].float(), padding=1, groups=groups)

    x = (X.reshape(4, 8, 8, 8).round() * 0.3).cpu()
    compiled = whole(layer, x.to(DEVICE))
    assert "int8 weights, runs in float32" in refcompiler.explain(compiled)
    with torch.backends.cudnn.flags(allow_tf32=False):
        expected = layer(x.to(DEVICE))
    assert (compiled(x.to(DEVICE)) - expected).norm() < 1e-6 * expected.norm()


def weight_only(kind):
    """A layer with a million weights, and how many bytes each may take."""
    low, high = (0, 16) if kind == "uint4" else (-8, 8) if kind == "int4" else (0, 120)
    q = torch.randint(low, high, (1024, 1024), device=DEVICE).float()
    scales = torch.rand(1024, 8, device=DEVICE) + 0.5
    if kind == "fake":
        zeros = torch.zeros(1024, dtype=torch.int32, device=DEVICE)
        return lambda: torch.fake_quantize_per_channel_affine(q, scales[:, 0], zeros, 0, 0, 255), 1
    if kind in ("int4", "uint4", "groups"):
        q, zeros = q.to(torch.int8), torch.full_like(scales, 5 * (kind == "uint4"))
        size = 1 if kind == "groups" else 0.5
        return lambda: Q.dequantize_per_channel_group(
            q, scales, zeros, *INT8, 128, torch.float32
        ), size
    if kind == "packed":
        pairs = q[:, :512].to(torch.uint8)
        return lambda: torch.cat([pairs & 15, pairs >> 4], 1) * scales[:, :1], 0.5
    q = q.to(kind)
    return lambda: q.float() * scales[:, :1], 1


@pytest.mark.parametrize(
    "kind",
    [
        torch.int8,
        torch.uint8,
        FLOAT8,
        torch.float8_e5m2,
        "fake",
        "groups",
        "int4",
        "uint4",
        "packed",
    ],
)
def test_weights_are_not_widened(kind, tmp_path):
    runtime_cache._shared.cache_clear()  # or the file would hold the kernels of earlier tests too
    (weight, size), x = weight_only(kind), torch.randn(4, 1024, device=DEVICE)
    compiled, expected = whole(lambda x: F.linear(x, weight()), x), F.linear(x, weight())
    [segment] = segments_of(compiled.body).values()
    kernels = 0.6  # megabytes that any engine takes
    assert len(bytes(segment.engine.serialize())) < (size + kernels) * 2**20
    actual = reloaded(compiled, tmp_path)(x)
    assert (actual - expected).norm() < 2e-3 * expected.norm()
    # The file has the engine, the lowered graph, and for a constant that is no buffer, the export.
    exported = 4 if kind == "fake" else 1
    assert (tmp_path / "module").stat().st_size < (2 * size + exported + 2 * kernels) * 2**20


def four_bit_layer(outputs, terms, group, dtype, zero_point):
    q = torch.randint(-8, 8, (outputs, terms), dtype=torch.int8, device=DEVICE)
    scale = (torch.rand(outputs, terms // group, device=DEVICE) / 400 + 1 / 400).to(dtype).float()
    zeros, bias = torch.full_like(scale, zero_point), torch.randn(outputs).to(DEVICE, dtype) / 8
    layout = -8, 7, torch.int8, group, dtype
    return lambda x: F.linear(x, Q.dequantize_per_channel_group(q, scale, zeros, *layout), bias)


def attend(*operands):
    q, k, v = (x.unflatten(-1, (2, -1)).transpose(1, 2) for x in operands)
    return (q @ k.mT).softmax(-1) @ v


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("terms", [32, 128])
@pytest.mark.parametrize("form", ["split", "siblings", "gated"])
def test_four_bit_layers_survive_fusion(form, terms, dtype):
    joined, *parts = (four_bit_layer(n, terms, 32, dtype, 0) for n in (96, 32, 32, 32))
    model = {
        "split": lambda x: attend(*joined(x).split(32, -1)),
        "siblings": lambda x: attend(*(layer(x) for layer in parts)),
        "gated": lambda x: F.silu(parts[0](x)) * parts[1](x) + parts[2](x),
    }[form]
    x = torch.randn(16, 2, terms, device=DEVICE).to(dtype) * 4
    actual, expected = whole(model, x)(x).float(), model(x).float()
    assert (actual - expected).norm() < 4 * max(torch.finfo(dtype).eps, 2**-10) * expected.norm()


@pytest.mark.parametrize("use_fp32_acc", [False, True])
@pytest.mark.parametrize(("rows", "zero_point"), [(1, 0), (4, 3), (200, 0)])
def test_four_bit_layers_take_large_and_small_rows_in_float16(rows, zero_point, use_fp32_acc):
    layer = four_bit_layer(64, 1024, 128, torch.float16, zero_point)
    gains = torch.logspace(3.5, -2, rows, device=DEVICE)[:, None]
    x = (torch.randn(rows, 1024, device=DEVICE) * gains).half()
    actual, expected = whole(layer, x, use_fp32_acc=use_fp32_acc)(x).float(), layer(x).float()
    assert ((actual - expected).norm(dim=1) < 2**-8 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("limit", [448, 400])
def test_a_clamp_before_float8_saturates_and_keeps_nan(limit, dtype):
    def rounded(x):
        clamped = x.clamp(-limit, limit)
        return clamped.to(FLOAT8).float(), clamped

    x = torch.tensor([0.3, 430, -470, 1e4, math.inf, -math.inf, math.nan], device=DEVICE).to(dtype)
    torch.testing.assert_close(whole(rounded, x)(x), rounded(x), rtol=0, atol=0, equal_nan=True)


def test_a_mask_of_bytes_is_still_folded():
    mask = (X > 0).to(torch.uint8)
    assert accelerated_ops(build(lambda x: x * (1 - mask.float()), X)) == ["aten.mul.Tensor"]


def test_four_bit_weights_unpack_to_what_was_packed():
    q = torch.arange(-8, 8).repeat(2, 1)
    assert quantized.pack(q)[0, :2].tolist() == [0x98, 0xBA]
    assert torch.equal(quantized.unpack(quantized.pack(q)), q.to(torch.int8))


@needs_gpu
@pytest.mark.parametrize("terms, size", [(1024, 128), (96, 32), (192, 64), (512, 256)])
def test_pytorchs_kernel_reads_repacked_weights(terms, size):
    packed = quantized.pack(torch.randint(-8, 8, (24, terms), device=DEVICE))
    scale, offset = torch.randint(1, 4, (2, 24, terms // size), device=DEVICE).bfloat16()
    x = torch.eye(terms, device=DEVICE).bfloat16()
    actual = torch._weight_int4pack_mm(x, *quantized.for_int4_kernel(packed, scale, offset))
    assert torch.equal(actual, quantized.int4_linear(x, packed, scale, offset))


@needs_gpu
@pytest.mark.parametrize("kind", [torch.int8, FLOAT8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("count", [1, 32])
def test_pytorchs_kernels_compute_quantized_linear(kind, dtype, count):
    q, scales = (X / 16).to(kind), (SCALES[:count, None], SCALES[None, :count])
    operands = q, q, *scales, ZEROS[:32].to(dtype)
    expected = quantized.LINEAR(*(x.cpu() for x in operands), dtype, False)
    actual = quantized.LINEAR(*operands, dtype, False).cpu()
    torch.testing.assert_close(actual, expected, rtol=2**-7, atol=2**-4)


def calibrated(kind):
    model = nn.Sequential(nn.ReLU(), kind()).to(DEVICE).eval()
    model(X)
    return model


def test_frozen_fake_quantize_runs_in_an_engine():
    model = calibrated(FakeQuantize).apply(disable_observer)
    x = (X.round() * model[1].scale).abs()
    torch.testing.assert_close(whole(model, X)(x + 0.1), model(x + 0.1))
    assert not torch.allclose(model(x + 0.1), x + 0.1)
    assert torch.is_tensor(model[1].observer_enabled)


def test_fake_quantize_that_observes_says_how_to_freeze_it():
    with pytest.raises(ExportError, match=r"1 is a FakeQuantize.*disable_observer"):
        build(calibrated(FakeQuantize), X)


def test_torch_compile_says_that_it_leaves_fake_quantize_to_pytorch():
    with pytest.warns(refcompiler.RefCompilerWarning, match="leave out ir='torch_compile'"):
        refcompiler.compile(calibrated(FakeQuantize), ir="torch_compile")


def test_qint8_modules_are_refused_by_name():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(64, 8)), {nn.Linear})
    with pytest.raises(ExportError, match=r"0.* holds torch.qint8 weights"):
        build(model, X.cpu())


def test_fused_fake_quantize_says_how_to_convert_it():
    model = calibrated(FusedMovingAvgObsFakeQuantize).apply(disable_observer)
    compiled = build(model, X)
    assert "convert_pt2e" in refcompiler.explain(compiled)
    assert torch.equal(compiled(X), model(X))


def test_autocast_does_not_narrow_an_integer_sum():
    q = torch.full((32, 64), 100, dtype=torch.int8, device=DEVICE)

    def layer(q):
        return torch._int_mm(q, q.T).float() * SCALES[:32].mul(2**-10)

    spec = refcompiler.Input(shape=q.shape, dtype=q.dtype)  # so that nothing is calibrated
    compiled = build(layer, spec, enable_autocast=True, autocast_low_precision_type=torch.float16)
    assert torch.equal(compiled(q).float(), layer(q))

"""Measured placement hands quantised products to PyTorch's kernels."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers the ops
import torch.nn.functional as F

from refcompiler.ir import quantized
from refcompiler.runtime.segment import segments_of
from refcompiler.tuning import placement_rewrites

from ..models import DEVICE, accelerated_ops, build, needs_gpu, reloaded
from .test_placement import clock, fallbacks  # noqa: F401

Q = torch.ops.quantized_decomposed


def eight_bit_layers(dtype):
    weight = torch.randint(-8, 8, (64, 64), device=DEVICE).to(dtype)
    scale = torch.full((), 1 / 16, device=DEVICE)

    def layer(x):
        q = (x.relu() * 4).round().clamp(0, 100).to(dtype)
        if dtype == torch.int8:
            return torch._int_mm(q, weight.T).float() / 256
        return torch._scaled_mm(q, weight.T, scale, scale, out_dtype=torch.float32)

    return lambda x: layer(layer(x) + 1) - 1


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_the_engine_quantises_and_pytorch_multiplies(clock, monkeypatch, dtype, tmp_path):  # noqa: F811
    if DEVICE == "cpu":  # here PyTorch has no such kernel, so only the choice is told that it has
        monkeypatch.setattr(placement_rewrites, "_has_kernel", lambda node: True)
    clock.faster, model, x = "quantized_linear", eight_bit_layers(dtype), torch.randn(32, 64)
    compiled = build(model, x := x.to(DEVICE), placement="measured")
    assert fallbacks(compiled) == [str(quantized.LINEAR)] * 2
    *quantising, _ = segments_of(compiled.body).values()
    assert [[x.dtype for x in each.bindings.outputs] for each in quantising] == [[dtype]] * 2
    assert [line.endswith("in PyTorch") for line in compiled.summary.quantized] == [True, True]
    assert torch.equal(reloaded(compiled, tmp_path)(x), model(x))


def test_a_float8_input_is_rounded_by_the_kernel_that_computes_it(clock, monkeypatch):  # noqa: F811
    monkeypatch.setattr(placement_rewrites, "_has_kernel", lambda node: True)
    weight, one = (
        torch.eye(64, device=DEVICE).to(torch.float8_e4m3fn),
        torch.ones((), device=DEVICE),
    )

    def layer(x):
        q = (F.gelu(x.view(4, 8, 64)).float() / 0.25).clamp(-448, 448).to(weight.dtype)
        return torch._scaled_mm(q.reshape(32, 64), weight.T, one, one, out_dtype=x.dtype)

    clock.faster, x = "quantized_linear", torch.randint(4, 200, (32, 64), device=DEVICE).half()
    compiled = build(layer, x, placement="measured")
    [segment] = segments_of(compiled.body).values()
    assert bytes(segment.engine.serialize()).count(b" function={ name=") == 1
    assert torch.equal(compiled(x), layer(x))


@pytest.mark.parametrize(("steps", "products"), [((4, 4, 4), 1), ((4, 2, 4), 2), ((1, 2, 4), 3)])
def test_eight_bit_layers_are_merged_if_they_round_their_input_alike(steps, products):
    weights = torch.randint(-8, 8, (3, 32, 64), device=DEVICE).to(torch.float8_e4m3fn)
    scales = [torch.full((), 2.0**-i, device=DEVICE) for i in range(3)]
    steps, one = [torch.full((), x * 1.0, device=DEVICE) for x in steps], scales[0]
    biases = [None, *torch.randint(8, (2, 32), device=DEVICE).half()]

    def projections(x):
        return [
            torch._scaled_mm((x * step).to(w.dtype), w.T, one, scale, bias, out_dtype=torch.half)
            for w, step, scale, bias in zip(weights, steps, scales, biases, strict=True)
        ]

    x = torch.randint(-2, 3, (32, 64), device=DEVICE).float()
    compiled = build(projections, x, share_weights=True)
    assert accelerated_ops(compiled).count(str(quantized.LINEAR)) == products
    torch.testing.assert_close(compiled(x), projections(x), rtol=0, atol=0)


def four_bit_layers():
    weights = torch.randint(0, 16, (3, 64, 128), dtype=torch.int8, device=DEVICE)
    scales = torch.rand(3, 64, 4, device=DEVICE) / 64 + 0.01
    zeros = torch.randint(6, 10, (3, 64, 4), device=DEVICE)

    def projections(x):
        x = x.tanh()
        query, key, value = (
            F.linear(x, Q.dequantize_per_channel_group(*each, 0, 15, torch.int8, 32, x.dtype))
            for each in zip(weights, scales, zeros, strict=True)
        )
        return query + 2 * key - value

    return projections, torch.randn(2, 3, 128, device=DEVICE).bfloat16()


def test_four_bit_layers_that_read_one_tensor_are_merged():
    model, x = four_bit_layers()
    compiled = build(model, x, share_weights=True)
    assert accelerated_ops(compiled).count(str(quantized.INT4_LINEAR)) == 1
    assert (compiled(x) - model(x)).norm() < 2**-6 * model(x).norm()


@needs_gpu
def test_four_bit_weights_are_repacked_for_pytorch(clock, tmp_path):  # noqa: F811
    clock.faster, (model, x) = "int4_linear", four_bit_layers()
    compiled = build(model, x, placement="measured")
    assert fallbacks(compiled).count("aten._weight_int4pack_mm.default") == 1
    assert compiled.convention.is_capturable
    assert (reloaded(compiled, tmp_path)(x) - model(x)).norm() < 2**-6 * model(x).norm()


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, None])
def test_quantised_products_are_timed(dtype):
    model, x = four_bit_layers()
    if dtype is not None:
        model, x = eight_bit_layers(dtype), torch.randn(32, 64, device=DEVICE)
    notes = build(model, x, placement="measured").summary.notes
    assert any("_linear [" in note and " us" in note for note in notes), notes

"""Ways to quantise a model's layers. Each gives the graph that a real quantiser would."""

import unittest
from functools import partial

import torch
import torch.ao.quantization.fx._decomposed  # registers PT2E's ops
import torch.nn.functional as F
from torch import nn

PT2E, FP8 = torch.ops.quantized_decomposed, torch.float8_e4m3fn
INT8, UINT8 = (-128, 127, torch.int8), (0, 255, torch.uint8)
BLOCK = 32
CPU_TAKES_ROW_SCALES = torch.__version__ >= "2.13"
LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d)


def scale_of(x, top, dims=None):
    """The scale that maps the largest magnitude along `dims` to `top`."""
    return x.float().abs().amax(dims or (), keepdim=bool(dims)).clamp(min=1e-6) / top


def to_int8(x, scale):
    return (x.float() / scale).round().clamp(-128, 127).to(torch.int8)


def to_fp8(x, scale):
    return (x.float() / scale).clamp(-448, 448).to(FP8)


def to_int4(weight):
    """Values from 0 to 15, and each block's scale and lowest value."""
    blocks = weight.float().unflatten(1, (-1, BLOCK))
    low, high = blocks.aminmax(dim=2, keepdim=True)
    scale = (high - low) / 15
    return ((blocks - low) / scale).round().flatten(1).to(torch.uint8), scale, low


def nibbles(q):
    return q[:, ::2] << 4 | q[:, 1::2]


def int4pack(q):
    """Each device's kernel has its own layout."""
    if q.is_cuda:
        return torch._convert_weight_to_int4pack(nibbles(q), 2)
    return torch._convert_weight_to_int4pack_for_cpu(q.int(), 1)


def int4_mm(x, packed, scales_and_zeros):
    kernel = torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu
    return kernel(x, packed, BLOCK, scales_and_zeros)


def fp8_mm(a, b, scale_a, scale_b, bias=None, dtype=torch.bfloat16):
    if not (CPU_TAKES_ROW_SCALES or a.is_cuda or scale_b.numel() == 1):
        raise unittest.SkipTest("this PyTorch takes a scale for each row only on CUDA")
    return torch._scaled_mm(a, b.t(), scale_a, scale_b, bias, out_dtype=dtype)


class Bound(nn.Module):
    """A function whose last arguments are buffers."""

    def __init__(self, function, *tensors):
        super().__init__()
        self.function, self.names = function, [f"held{i}" for i in range(len(tensors))]
        for name, x in zip(self.names, tensors, strict=True):
            self.register_buffer(name, x)

    def forward(self, *args):
        return self.function(*args, *[getattr(self, name) for name in self.names])


# Weights. Each takes one and its axis of output channels, and returns a module that restores it.


def other_dims(w, axis):
    return [dim for dim in range(w.dim()) if dim != axis]


def int8_tensor(w, axis):
    scale = scale_of(w, 127).item()
    return Bound(lambda q: PT2E.dequantize_per_tensor(q, scale, 0, *INT8), to_int8(w, scale))


def int8_channel(w, axis):
    scale = scale_of(w, 127, other_dims(w, axis))
    held = to_int8(w, scale), scale.flatten(), torch.zeros_like(scale.flatten(), dtype=torch.int64)
    return Bound(lambda *held: PT2E.dequantize_per_channel(*held, axis, *INT8), *held)


def fake_channel(w, axis):
    scale = scale_of(w, 127, other_dims(w, axis)).flatten()
    held = w.float(), scale, torch.zeros_like(scale, dtype=torch.int32)
    return Bound(
        lambda *held: torch.fake_quantize_per_channel_affine(*held, axis, -128, 127), *held
    )


def fp8_channel(w, axis):
    scale = scale_of(w, 448, other_dims(w, axis))
    return Bound(lambda q, scale: q.float() * scale, to_fp8(w, scale), scale)


def fp8_block(w, axis):
    scale = scale_of(blocks := w.unflatten(1, (-1, BLOCK)), 448, [2])
    return Bound(lambda q, scale: (q.float() * scale).flatten(1), to_fp8(blocks, scale), scale)


def int4_group(w, axis):
    q, scale, low = to_int4(w)
    held = q.to(torch.int8) - 8, scale[..., 0], (-low / scale - 8).round()[..., 0].to(torch.int8)
    rest = -8, 7, torch.int8, BLOCK, torch.float32
    return Bound(lambda *held: PT2E.dequantize_per_channel_group(*held, *rest), *held)


def int4_nibbles(w, axis):
    def unpack(packed, scale, low):
        q = torch.stack([packed >> 4, packed & 15], -1).view(len(packed), -1, BLOCK)
        return (q * scale + low).flatten(1)

    q, scale, low = to_int4(w)
    return Bound(unpack, nibbles(q), scale, low)


# Activations. Each takes a sample, and returns a module that quantises and dequantises.


def there_and_back(x, *how, ops=(PT2E.quantize_per_tensor, PT2E.dequantize_per_tensor)):
    return ops[1](ops[0](x, *how), *how)


def affine(seen):
    low, high = min(seen.min().item(), 0), seen.max().item()
    return (high - low) / 255, round(-low * 255 / (high - low))


def int8_static(seen):
    scale = scale_of(seen, 127).item()
    return Bound(lambda x: there_and_back(x, scale, 0, *INT8))


def uint8_static(seen):
    scale, zero = affine(seen)
    return Bound(lambda x: there_and_back(x, scale, zero, *UINT8))


def fake_static(seen):
    scale, zero = affine(seen)
    return Bound(lambda x: torch.fake_quantize_per_tensor_affine(x, scale, zero, 0, 255))


def fp8_static(seen):
    return Bound(lambda x, scale: to_fp8(x, scale).float() * scale, scale_of(seen, 448))


def int8_dynamic(seen):
    choose = partial(PT2E.choose_qparams.tensor, eps=2.0**-12, dtype=torch.int8)
    ops = PT2E.quantize_per_tensor.tensor, PT2E.dequantize_per_tensor.tensor
    return Bound(lambda x: there_and_back(x, *choose(x, -128, 127), *INT8, ops=ops))


def int8_token(seen):
    def rounded(x):
        how = *PT2E.choose_qparams_per_token_asymmetric(x, torch.int8), *INT8
        return PT2E.dequantize_per_token(PT2E.quantize_per_token(x, *how), *how, torch.float32)

    return Bound(rounded)


# Layers. Each takes the float layer and a sample of its input.


class Dequantizing(nn.Module):
    """The layer's float op, between quantise and dequantise ops."""

    def __init__(self, layer, seen, weight, inputs=None, outputs=None):
        super().__init__()
        is_transposed = isinstance(layer, nn.ConvTranspose2d)
        self.weight, self.bias = weight(layer.weight.data, int(is_transposed)), layer.bias
        self.inputs = inputs(seen) if inputs else nn.Identity()
        self.outputs = outputs(layer(seen)) if outputs else nn.Identity()
        names = ["stride", "padding", "dilation", "groups", *["output_padding"] * is_transposed]
        self.arguments = {name: getattr(layer, name) for name in names if hasattr(layer, name)}
        self.op = F.conv_transpose2d if is_transposed else getattr(F, type(layer).__name__.lower())

    def forward(self, x):
        operands = self.inputs(x).to(x.dtype), self.weight().to(x.dtype), self.bias
        return self.outputs(self.op(*operands, **self.arguments)).to(x.dtype)


class Kernel(nn.Module):
    """A linear layer on one of PyTorch's quantised matmuls."""

    def __init__(self, layer, seen, matmul):
        super().__init__()
        self.matmul, self.bias = matmul(layer.weight.data, seen), layer.bias

    def forward(self, x):
        y = self.matmul(x.flatten(0, -2)).to(x.dtype).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias


def int_mm(w, seen, static):
    def matmul(x, q, scale, x_scale=None):
        x_scale = scale_of(x, 127, [1]) if x_scale is None else x_scale
        return torch._int_mm(to_int8(x, x_scale), q.t()) * x_scale * scale

    scale = scale_of(w, 127, [1])
    return Bound(matmul, to_int8(w, scale), scale.flatten(), *[scale_of(seen, 127)] * static)


def scaled_mm(w, seen, static, dims=None):
    def matmul(x, q, scale, x_scale=None):
        x_scale = scale_of(x, 448, dims) if x_scale is None else x_scale
        return fp8_mm(to_fp8(x, x_scale), q, x_scale, scale, dtype=x.dtype)

    scale = scale_of(w, 448, dims)
    return Bound(
        matmul,
        to_fp8(w, scale),
        scale.view(1, -1) if dims else scale,
        *[scale_of(seen, 448)] * static,
    )


def int4pack_mm(w, seen):
    q, scale, low = to_int4(w)
    scales_and_zeros = torch.cat([scale, low + 8 * scale], 2).transpose(0, 1).contiguous()
    return Bound(int4_mm, int4pack(q), scales_and_zeros.to(w.dtype))


def by_torchao(layer, seen, config):
    from torchao import quantization

    options = config(quantization, seen)
    options.set_inductor_config = False  # or it changes Inductor's settings for every later case
    quantization.quantize_(layer, options)
    return layer


def with_outliers(build):
    """One large weight in each row, as trained models have, lifts INT8's error above TF32's."""
    model = build()
    for layer in model.modules():
        if type(layer) in LAYERS:
            rows = layer.weight.data.flatten(1)
            index, norms = torch.arange(len(rows)), rows.norm(dim=1, keepdim=True)
            rows[index, index % rows.shape[1]] = 6 * rows.abs().amax(1) * rows[:, -1].sign()
            rows *= norms / rows.norm(dim=1, keepdim=True)
    return model


@torch.no_grad()
def quantize(model, convert, sample, blocks_only):
    """Replace each layer by `convert(layer, its input)`, given a sample of the model's input."""
    whole, seen = nn.Sequential(model), {}
    layers = {name: x for name, x in whole.named_modules() if type(x) in LAYERS}
    hooks = [x.register_forward_pre_hook(seen.__setitem__) for x in layers.values()]
    device = next(model.parameters()).device
    whole(sample.draw("opt", torch.Generator().manual_seed(0), device))
    for hook in hooks:
        hook.remove()
    for name, layer in layers.items():
        if not blocks_only or all(size % BLOCK == 0 for size in layer.weight.shape):
            whole.set_submodule(name, convert(layer, *seen[layer]))
    return whole[0].eval()

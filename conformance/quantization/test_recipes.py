"""Each recipe of quantisation, applied to the layers and models of the other chapters."""

import unittest
from functools import partial

import torch
from torch import nn

from refcompiler.testing.cases import Cases, Dynamic, Net, Random

from ..common import FLOATS
from ..models.test_models import MODELS, keep_first
from ..ops.test_layers import LAYERS
from . import recipes as r

cases = Cases("quantized", one_frontend=True, requirement="8.3")


def qdq(weight, inputs=None, outputs=None):
    return partial(r.Dequantizing, weight=weight, inputs=inputs, outputs=outputs)


def kernel(matmul, **options):
    return partial(r.Kernel, matmul=partial(matmul, **options))


def torchao(name, **options):
    """An option that is a function gets `torchao.quantization` and a sample of the input."""

    def config(ao, seen):
        given = {key: x(ao, seen) if callable(x) else x for key, x in options.items()}
        if name.startswith(("Int4", "Float8Dynamic")) and not seen.is_cuda:
            raise unittest.SkipTest(f"torchao's {name}Config needs CUDA")
        return getattr(ao, f"{name}Config")(**given)

    return partial(r.by_torchao, config=config)


def per(name, *size):
    return lambda ao, seen: getattr(ao, f"Per{name}")(*size)


FOR_ANY_LAYER = {
    "int8-weights-tensor": qdq(r.int8_tensor),
    "int8-weights-channel": qdq(r.int8_channel),
    "int8-static": qdq(r.int8_channel, r.int8_static),
    "uint8-static": qdq(r.int8_channel, r.uint8_static, r.uint8_static),
    "int8-dynamic": qdq(r.int8_tensor, r.int8_dynamic),
    "int8-fake": qdq(r.fake_channel, r.fake_static),
    "fp8-weights-channel": qdq(r.fp8_channel),
    "fp8-static": qdq(r.fp8_channel, r.fp8_static),
}
# These take only linear layers whose sizes are whole blocks.
FOR_BLOCKS = {
    "fp8-weights-block": qdq(r.fp8_block),
    "int4-weights-block": qdq(r.int4_group),
    "int4-weights-nibbles": qdq(r.int4_nibbles),
    "int4-dynamic-token": qdq(r.int4_group, r.int8_token),
    "int_mm-static": kernel(r.int_mm, static=True),
    "int_mm-dynamic": kernel(r.int_mm, static=False),
    "scaled_mm-static": kernel(r.scaled_mm, static=True),
    "scaled_mm-dynamic": kernel(r.scaled_mm, static=False),
    "scaled_mm-rows": kernel(r.scaled_mm, static=False, dims=[1]),
    "int4pack_mm": kernel(r.int4pack_mm),
    "torchao-int8-weights": torchao("Int8WeightOnly"),
    "torchao-int8-static": torchao(
        "Int8StaticActivationInt8Weight",
        granularity=per("Tensor"),
        act_quant_scale=lambda ao, seen: r.scale_of(seen, 127, list(range(seen.dim()))),
    ),
    "torchao-int8-dynamic": torchao("Int8DynamicActivationInt8Weight"),
    "torchao-fp8-weights": torchao("Float8WeightOnly"),
    "torchao-fp8-dynamic": torchao("Float8DynamicActivationFloat8Weight"),
    "torchao-fp8-rows": torchao("Float8DynamicActivationFloat8Weight", granularity=per("Row")),
    "torchao-int4-weights": torchao(
        "IntxWeightOnly", weight_dtype=torch.int4, granularity=per("Group", r.BLOCK)
    ),
    "torchao-int4-packed": torchao(
        "Int4WeightOnly", group_size=r.BLOCK, int4_packing_format="tile_packed_to_4d"
    ),
}
# CUDA has kernels for these in bfloat16 alone.
IN_BFLOAT16 = ("scaled_mm-rows", "int4pack_mm", "torchao-fp8-rows", "torchao-int4-packed")


def floats(*shape):
    return lambda dtype: Random(*shape, dtype=dtype)


def tokens(*shape):
    return lambda dtype: Random(*shape, dtype=torch.int64, within=(0, 8), then=keep_first)


# CUDA's quantised matmuls want more than 16 rows, and sizes that are multiples of 16.
WIDE = {
    "linear-wide": (partial(nn.Linear, 64, 32), floats(2, 16, 64)),
    "linear-dynamic": (partial(nn.Linear, 64, 96, bias=False), floats(Dynamic(2, 3, 5), 16, 64)),
    "gpt2": (MODELS["gpt2"][0], tokens(16, 2)),
}
NAMES = "linear conv1d conv2d-norm conv2d-depthwise conv2d-shared deconv2d-dilated"
OTHERS = {
    **{name: (LAYERS[name][0], floats(*LAYERS[name][1])) for name in NAMES.split()},
    "resnet": (MODELS["resnet"][0], floats(4, 3, 16, 16)),
    "vit": (MODELS["vit"][0], floats(4, 3, 32, 32)),
    "bert": (MODELS["bert"][0], tokens(8, 4)),
}
QUICK = ("int8-static/linear-wide/float32", "scaled_mm-static/linear-wide/float16")
STANDARD = (
    "int8-weights-channel/deconv2d-dilated/float32",
    "uint8-static/conv2d-norm/float32",
    "fp8-static/conv2d-norm/float16",
    "int_mm-dynamic/linear-dynamic/float16",
    "int4-weights-block/gpt2/float16",
)

for recipe, convert in (FOR_ANY_LAYER | FOR_BLOCKS).items():
    dtypes = [torch.bfloat16] if recipe in IN_BFLOAT16 else FLOATS
    is_fine = "int8-weights" in recipe
    for name, (build, inputs) in (WIDE if recipe in FOR_BLOCKS else WIDE | OTHERS).items():
        if (recipe, name) == ("int8-fake", "linear-dynamic"):
            continue  # PyTorch cannot trace `fake_quantize` at a symbolic size, for any backend
        for dtype in dtypes if name == "linear-wide" else dtypes[:2]:
            x, label = inputs(dtype), f"{recipe}/{name}/{dtype}".replace("torch.", "")
            then = partial(r.quantize, convert=convert, sample=x, blocks_only=recipe in FOR_BLOCKS)
            is_standard = label in STANDARD or (name, dtype) == ("linear-wide", dtypes[0])
            cases.add(
                label,
                Net(partial(r.with_outliers, build) if is_fine else build, dtype, then),
                x,
                needs=["torchao"] * recipe.startswith("torchao"),
                tier="quick" if label in QUICK else "standard" if is_standard else "full",
            )

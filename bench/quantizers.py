"""Quantises a workload with torchao, which is the `quantization` extra."""

import torch
from torch import nn

from refcompiler.testing.cases import Random


def static_float8(sample: Random, model: nn.Module) -> nn.Module:
    """FP8 weights and activations, with one scale for each tensor, calibrated on one batch."""
    from torchao.prototype.quantization import quant_api
    from torchao.quantization import quantize_

    def fits_kernel(layer: nn.Module, name: str) -> bool:
        return type(layer) is nn.Linear and not any(size % 16 for size in layer.weight.shape)

    config = quant_api.Float8StaticActivationFloat8WeightConfig
    quantize_(model, config(step="prepare", set_inductor_config=False), fits_kernel)
    with torch.no_grad():
        model(sample.draw("opt", torch.Generator().manual_seed(1), next(model.parameters()).device))
    quantize_(model, config(step="convert", set_inductor_config=False))
    return model


def int4_weights(model: nn.Module) -> nn.Module:
    """On a GPU, in the layout of PyTorch's INT4 kernel."""
    from torchao import quantization as ao

    config = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))
    if next(model.parameters()).is_cuda:
        layout = {"group_size": 128, "int4_packing_format": "tile_packed_to_4d"}
        config = ao.Int4WeightOnlyConfig(**layout, set_inductor_config=False)
    ao.quantize_(model, config)
    return model

"""Full-size library models at dynamic sizes, as cases for the suite. It needs a GPU.

    pytest tools/model_sweep.py -n 14

Each model has a dynamic batch, and a dynamic length or image size if it allows one. Weights are
random. It passes if it is right and one engine, or one for each variant where it is `Branching`.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from refcompiler.testing.cases import Branching, Cases, Guarded, Net, Random

cases = Cases("libraries", one_frontend=True)
BATCH, SIDE, LENGTH = Guarded(1, 2, 4), Guarded(96, 224, 288), Guarded(1, 32, 96)
IMAGE = Random(BATCH, 3, SIDE, SIDE)
IDS = Random(BATCH, LENGTH, dtype=torch.int64, within=(5, 250))
# The first token is always kept, and then about half of the rest.
MASK = Random(
    BATCH,
    LENGTH,
    dtype=torch.int64,
    within=(0, 3),
    then=lambda x: (x.cumsum(1) - x <= x.shape[1] // 2).long(),
)


class Model(nn.Module):
    """Takes positional inputs, and returns the model's first output."""

    def __init__(self, build: Callable[[], nn.Module], *names: str, **fixed: Any) -> None:
        super().__init__()
        self.model, self.names, self.fixed = build(), names, fixed
        for weight in self.model.parameters():
            # Heads and layer scales start at or near 0, which would hide the layers before them.
            if weight.abs().max() < 1e-3:
                nn.init.normal_(weight, std=0.05)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        given = dict(zip(self.names, inputs[1:], strict=True))
        result = self.model(inputs[0], **given, **self.fixed)
        if isinstance(result, dict):
            return next(iter(result.values()))
        return result[-1] if isinstance(result, list | tuple) else result


def add(
    library: str, name: str, build: Any, *inputs: Random, names: Any = (), **fixed: Any
) -> None:
    model = Net(partial(Model, build, *names, **fixed))
    cases.add(f"{library}/{name}", model, *inputs, needs=[library], segments=1)


def square(side: int) -> Random:
    return Random(BATCH, 3, side, side)


def create(library: str, function: str, name: str, **arguments: Any) -> nn.Module:
    return getattr(importlib.import_module(library), function)(name, **arguments)


def timm(names: str, image: Random = IMAGE, **arguments: Any) -> None:
    for name in names.split():
        add("timm", name, partial(create, "timm", "create_model", name, **arguments), image)


def torchvision(names: str, *inputs: Random, **arguments: Any) -> None:
    for name in names.split():
        build = partial(create, "torchvision.models", "get_model", name, **arguments)
        add("torchvision", name, build, *inputs)


def hugging_face(kind: str, config: dict[str, Any]) -> nn.Module:
    model: Any = getattr(importlib.import_module("transformers"), kind)
    return model(model.config_class(**config))


def transformers(kinds: str, *inputs: Random, config: Any = None, **call: Any) -> None:
    for kind in kinds.split():
        add("transformers", kind, partial(hugging_face, kind, config or {}), *inputs, **call)


torchvision(
    """
    alexnet vgg11_bn resnet50 resnext50_32x4d squeezenet1_1 densenet121 shufflenet_v2_x1_0
    mnasnet1_0 mobilenet_v2 mobilenet_v3_large efficientnet_b0 regnet_y_400mf convnext_tiny
    """,
    IMAGE,
)
torchvision("googlenet", IMAGE, init_weights=False)
torchvision(
    "fcn_resnet50 deeplabv3_resnet50 lraspp_mobilenet_v3_large", IMAGE, weights_backbone=None
)
torchvision("vit_b_16 swin_t", square(224))
torchvision("r3d_18", Random(BATCH, 3, Guarded(4, 8, 16), 112, 112))
PAIR = [Random(BATCH, 3, 128, 160, within=(-1, 1))] * 2
add(
    "torchvision",
    "raft_small",
    partial(create, "torchvision.models", "get_model", "raft_small"),
    *PAIR,
    names=["image2"],
    num_flow_updates=2,
)
timm(
    """
    resnet18 seresnet50 ecaresnet50d resnest50d res2net50_26w_4s resnetv2_50 resnet50_gn repvgg_a2
    cspresnet50 dla34 dpn68 ghostnet_100 rexnet_100 lcnet_100 mobilenetv4_conv_small xception41
    efficientnetv2_rw_t nfnet_l0 convnextv2_nano poolformer_s12 inception_next_tiny pvt_v2_b1
    """
)
timm("vit_small_patch16_224 deit3_small_patch16_224 beit_base_patch16_224", square(224))
timm("levit_128 mixer_b16_224 pit_s_224 swin_tiny_patch4_window7_224", square(224))
timm("eva02_small_patch14_224 efficientformer_l1", square(224))

MASKED, NO_CACHE = {"names": ["attention_mask"]}, {"use_cache": False}
transformers("BertModel RobertaModel DistilBertModel AlbertModel ElectraModel", IDS, MASK, **MASKED)
transformers("MPNetModel", IDS, MASK, **MASKED)
transformers("GPT2LMHeadModel OPTForCausalLM", IDS, MASK, **MASKED, **NO_CACHE)
transformers("T5Model", IDS, IDS, names=["decoder_input_ids"], **NO_CACHE)
transformers("CLIPTextModel", Random(BATCH, Guarded(1, 32, 77), dtype=torch.int64, within=(5, 250)))
# The sizes of SmolLM2-135M, and of Pythia-160M.
SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
SMOL |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
PYTHIA = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
PREFILL = {**MASKED, **NO_CACHE, "logits_to_keep": 1}
transformers("LlamaForCausalLM Qwen3ForCausalLM", IDS, MASK, config=SMOL, **PREFILL)
transformers(
    "GPTNeoXForCausalLM", IDS, MASK, config={**PYTHIA, "num_attention_heads": 12}, **PREFILL
)
transformers("ViTModel CLIPVisionModel SiglipVisionModel", square(224))
transformers("ConvNextModel SegformerModel", IMAGE)
# It resizes its position embeddings, unless the image has the size that it was trained on.
transformers("Dinov2Model", Random(BATCH, 3, Branching(*SIDE), Branching(*SIDE)))
transformers("Wav2Vec2Model", Random(BATCH, Guarded(4000, 16000, 48000)))

"""Small versions of library architectures, with random weights, each run as one segment."""

import importlib
from functools import partial

import torch
from torch import nn

from refcompiler.testing import zoo
from refcompiler.testing.cases import Cases, Net, Random

cases = Cases("architectures", one_frontend=True)


def add(name, build, *shapes, needs=(), tier="standard"):
    """Add a float32 case, and a half-precision one in the full tier.

    Each of `shapes` is a tuple, for a float input, or a `Random`, for token ids.
    """
    # Only in float16, BART has a data-dependent overflow check, which would break the graph.
    half = torch.bfloat16 if name == "bart" else torch.float16
    for dtype, its_tier in ((torch.float32, tier), (half, "full")):
        inputs = [x if isinstance(x, Random) else Random(*x, dtype=dtype) for x in shapes]
        model = Net(build, dtype)
        cases.add(f"{name}/{dtype}", model, *inputs, segments=1, needs=needs, tier=its_tier)


def tokens(*shape):
    return Random(*shape, dtype=torch.int64, within=(3, 32))


add("unet", partial(zoo.UNet, 4, 3), (1, 3, 16, 20))
add("lstm-tagger", partial(zoo.LSTMTagger, 32, 16, 5), tokens(2, 5))
add("decoder-with-cache-buffers", partial(zoo.CachingDecoder, 32, 32, 8), tokens(1, 1))
add(
    "encoder-decoder",
    partial(nn.Transformer, 16, 2, 1, 1, 32, batch_first=True),
    (2, 6, 16),
    (2, 4, 16),
)


class Transformer(nn.Module):
    """Wraps a `transformers` model to take positional inputs and return its first output."""

    def __init__(self, kind, config, names=(), part=None):
        super().__init__()
        kind = getattr(importlib.import_module("transformers"), kind)
        model = kind(kind.config_class(**config))
        self.model, self.names = getattr(model, part) if part else model, names

    def forward(self, first, *others):
        return self.model(first, **dict(zip(self.names, others, strict=True)))[0]


class WithPast(Transformer):
    """One step of generation, with the cache of its one layer as inputs and outputs."""

    def __init__(self, kind, config):
        super().__init__(kind, config)
        self.new_cache = importlib.import_module("transformers").DynamicCache

    def forward(self, ids, keys, values):
        cache = self.new_cache()
        cache.update(keys, values, 0)
        logits = self.model(ids, past_key_values=cache, use_cache=True).logits
        return logits, cache.layers[0].keys, cache.layers[0].values


# The default `initializer_range` of 0.02 would make attention so uniform that a wrong mask or
# position barely changes the result.
SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}
TEXT = {**SMALL, "vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
T5 = {"vocab_size": 32, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
SEQUENCE_TO_SEQUENCE = {"d_model": 32, "vocab_size": 32, "use_cache": False} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}
SPECIAL_TOKENS = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
WHISPER = {**SEQUENCE_TO_SEQUENCE, **SPECIAL_TOKENS, "num_mel_bins": 8, "max_source_positions": 10}
WAV2VEC2 = {**TEXT, "conv_dim": (8, 8), "conv_stride": (3, 2), "conv_kernel": (6, 3)}
STAGES = {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}
SWIN = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "window_size": 4}
SEGFORMER = {"num_encoder_blocks": 2, "num_attention_heads": [1, 2]}
IDS, IMAGE, PAST = tokens(2, 9), (1, 3, 16, 16), (2, 2, 5, 8)
MASK = Random(2, 9, dtype=torch.int64, within=(0, 4), then=lambda x: (x.cumsum(1) < 10).long())
MASKED, DECODED = ["attention_mask"], ["decoder_input_ids"]

hugging_face = partial(add, needs=["transformers"])
hugging_face(
    "llama-with-kv-cache", partial(WithPast, "LlamaForCausalLM", DECODER), tokens(2, 2), PAST, PAST
)
for name, (arguments, inputs, tier) in {
    "t5": (("T5Model", {**T5, "use_cache": False}, DECODED), [IDS, tokens(2, 4)], "standard"),
    "whisper-encoder": (("WhisperModel", WHISPER, (), "encoder"), [(2, 8, 20)], "standard"),
    "bert": (("BertModel", TEXT, MASKED), [IDS, MASK], "standard"),
    "roberta": (("RobertaModel", TEXT, MASKED), [IDS, MASK], "full"),
    "deberta-v2": (
        ("DebertaV2Model", {**TEXT, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]}),
        [IDS],
        "full",
    ),
    "gpt2": (("GPT2LMHeadModel", {**TEXT, "use_cache": False}), [IDS], "standard"),
    "mistral": (
        ("MistralModel", {**DECODER, "sliding_window": 4}, MASKED),
        [IDS, MASK],
        "standard",
    ),
    "gemma2": (("Gemma2ForCausalLM", {**DECODER, "sliding_window": 4}), [IDS], "full"),
    "qwen3": (("Qwen3Model", DECODER), [IDS], "full"),
    "bart": (("BartModel", SEQUENCE_TO_SEQUENCE), [IDS], "full"),
    "clip-text": (("CLIPTextModel", TEXT), [IDS], "standard"),
    "wav2vec2": (
        ("Wav2Vec2Model", {**WAV2VEC2, "num_conv_pos_embeddings": 4}),
        [(1, 90)],
        "standard",
    ),
    "vit": (("ViTModel", {**SMALL, "image_size": 16, "patch_size": 4}), [IMAGE], "standard"),
    "convnext": (("ConvNextModel", STAGES), [IMAGE], "standard"),
    "swin": (("SwinModel", {**SWIN, "depths": [2], "num_heads": [2]}), [IMAGE], "standard"),
    "segformer": (
        ("SegformerModel", {**STAGES, **SEGFORMER, "sr_ratios": [2, 1]}),
        [(1, 3, 32, 32)],
        "full",
    ),
}.items():
    hugging_face(name, partial(Transformer, *arguments), *inputs, tier=tier)


def from_torchvision(path, **arguments):
    module, _, name = f"torchvision.models.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)(num_classes=10, **arguments)


def from_timm(name, **arguments):
    return importlib.import_module("timm").create_model(name, num_classes=10, **arguments)


for name, build in {
    "resnet18": partial(from_torchvision, "resnet18"),
    "squeezenet": partial(from_torchvision, "squeezenet1_1"),
    "shufflenet": partial(
        from_torchvision,
        "ShuffleNetV2",
        stages_repeats=[2, 1, 1],
        stages_out_channels=[8, 16, 32, 48, 64],
    ),
    "densenet": partial(
        from_torchvision, "DenseNet", growth_rate=8, block_config=(2, 2), num_init_features=16
    ),
    "mobilenet-v3": partial(from_torchvision, "mobilenet_v3_small", width_mult=0.5),
}.items():
    add(f"torchvision-{name}", build, (1, 3, 64, 64), needs=["torchvision"])

for name, build in {
    "efficientnet": partial(from_timm, "test_efficientnet", pad_type="same"),
    "nfnet": partial(from_timm, "test_nfnet"),
    "convnext": partial(from_timm, "test_convnext"),
    "vit": partial(from_timm, "test_vit", img_size=64, depth=2),
}.items():
    add(f"timm-{name}", build, (1, 3, 64, 64), needs=["timm"])

"""What is timed: full-size models on a GPU, and small ones on the CPU. The weights are random."""

from functools import partial

import torch
from torch import float16, float32, int64, nn

from refcompiler.testing import zoo
from refcompiler.testing.benchmark.generation import Generation
from refcompiler.testing.cases import Cases, Dynamic, Guarded, Net, Random
from refcompiler.testing.zoo.transformers import TimmLayer

from . import quantizers

workloads = Cases("bench")
ON_DEVICE = {"cuda": [], "cpu": []}
SMALL = {"width": 64, "heads": 2, "depth": 2}


def add(device, name, model, *args, **fields):
    workloads.add(name, model, *args, **fields)
    ON_DEVICE[device].append(workloads.by_id[f"bench/{name}".replace("torch.", "")])


def add_float8(device, name, build, sample):
    model = Net(build, float16, partial(quantizers.static_float8, sample))
    add(device, f"{name}/fp8", model, sample, needs=["torchao"])


def images(side):
    return lambda batch, dtype: Random(batch, 3, side, side, dtype=dtype)


def tokens(batch, dtype, length=128):
    return Random(batch, length, dtype=int64, within=(1, 1000))


def five_small_ops(x, y):
    return ((x + y) * y - x).relu().sigmoid()


class Interrupted(nn.Sequential):
    """TensorRT has no `lgamma`, so PyTorch runs that between two engines."""

    def __init__(self, width):
        super().__init__(*(nn.Linear(width, width) for _ in range(4)))

    def forward(self, x):
        x = self[1](self[0](x).relu()).abs() + 1
        return self[3](self[2](x.lgamma()).relu())


def damped_resnet():
    """A ResNet with activations as small as a trained one's, so autocast keeps none in float32."""
    model = zoo.ResNet()
    for block in list(model)[2:-3]:
        block.branch[-1][0].weight.data /= 8
    return model


FULL_SIZE = {
    "resnet50": (zoo.ResNet, images(224)),
    "mobilenet_v3": (zoo.MobileNet, images(224)),
    "vit_b_16": (zoo.ViT, images(224)),
    "bert_base": (zoo.Bert, tokens),
}
for name, (build, inputs) in FULL_SIZE.items():
    for batch in (1, 32):
        for dtype in (float16, float32):
            add("cuda", f"{name}/b{batch}/{dtype}", Net(build, dtype), inputs(batch, dtype))
        add(
            "cuda",
            f"{name}/b{batch}/autocast",
            Net(damped_resnet if build is zoo.ResNet else build),
            inputs(batch, float32),
            options={"enable_autocast": True, "autocast_low_precision_type": float16},
            output_dtypes=[float16] * (2 if build is zoo.Bert else 1),
        )
timm_vit = partial(zoo.ViT, layer=TimmLayer)
add("cuda", "timm_vit_b_16/b32/float16", Net(timm_vit, float16), images(224)(32, float16))
add_float8("cuda", "timm_vit_b_16/b32", timm_vit, images(224)(32, float16))
add_float8("cuda", "bert_base/b32", zoo.Bert, tokens(32, float16))
add("cuda", "convnext_t/b32/float16", Net(zoo.ConvNeXt, float16), images(224)(32, float16))
add(
    "cuda",
    "whisper_small_encoder/b1/float16",
    Net(zoo.WhisperEncoder, float16),
    Random(1, 80, 3000, dtype=float16),
)
add(
    "cuda",
    "bert_base/b32/float16/fp32_acc",
    Net(zoo.Bert, float16),
    tokens(32, float16),
    options={"use_fp32_acc": True},
)
add("cuda", "gpt2_prefill/b1/float16", Net(zoo.GPT2, float16), tokens(1, float16, 512))
add("cuda", "five_ops/float16", five_small_ops, *[Random(64, 64, dtype=float16)] * 2)
add(
    "cuda",
    "interrupted/float16",
    Net(partial(Interrupted, 1024), float16),
    Random(64, 1024, dtype=float16),
)
add(
    "cuda",
    "bert_base/dynamic/float16",
    Net(zoo.Bert, float16),
    tokens(8, float16, Dynamic(16, 128, 384)),
)

SMALL_SIZE = {
    "small_resnet": (partial(zoo.ResNet, (1, 1), 8), images(64)),
    "small_mobilenet": (partial(zoo.MobileNet, [(3, 32, 16, True, True, 2)]), images(64)),
    "small_convnext": (partial(zoo.ConvNeXt, (1, 1), 16), images(64)),
    "small_vit": (partial(zoo.ViT, 64, **SMALL), images(64)),
    "small_bert": (partial(zoo.Bert, 1000, **SMALL), tokens),
    "small_gpt2_prefill": (partial(zoo.GPT2, 1000, **SMALL), tokens),
}
for name, (build, inputs) in SMALL_SIZE.items():
    add("cpu", f"{name}/b1/float32", Net(build), inputs(1, float32))
small_resnet, small_bert = SMALL_SIZE["small_resnet"][0], SMALL_SIZE["small_bert"][0]
add("cpu", "small_resnet/b32/float32", Net(small_resnet), images(32)(32, float32))
add(
    "cpu",
    "small_resnet/b1/autocast",
    Net(small_resnet),
    images(64)(1, float32),
    options={"enable_autocast": True, "autocast_low_precision_type": torch.bfloat16},
    output_dtypes=[torch.bfloat16],
)
add_float8("cpu", "small_bert/b1", small_bert, tokens(1, float16))
add("cpu", "five_ops/float32", five_small_ops, *[Random(64, 64)] * 2)
add("cpu", "interrupted/float32", Net(partial(Interrupted, 128)), Random(64, 128))
add("cpu", "small_bert/dynamic/float32", Net(small_bert), tokens(2, float32, Dynamic(8, 32, 128)))


def llama_on_gpu():
    """Drawing 1.2 billion weights on the CPU would take most of a minute."""
    torch.cuda.manual_seed(0)
    torch.set_default_dtype(float16)  # float32 would take twice the memory
    try:
        with torch.device("cuda"):
            return zoo.Llama()
    finally:
        torch.set_default_dtype(float32)


def generation(name, model, prompt):
    args = tokens(1, None, Guarded(1, 1, prompt)), torch.tensor(0)
    case = Generation(f"bench/{name}", model, args, needs=["torchao"] if model.then else [])
    workloads.defer(name, lambda *_: case, case.tier)
    return case


small_llama = partial(zoo.Llama, 1000, 64, key_heads=1, **SMALL)
DECODING = {
    "cuda": [
        generation("llama_1b/float16", Net(llama_on_gpu, float16), 128),
        generation(
            "llama_1b/int4", Net(llama_on_gpu, torch.bfloat16, quantizers.int4_weights), 128
        ),
    ],
    "cpu": [
        generation("small_llama/float32", Net(small_llama), 16),
        generation("small_llama/int4", Net(small_llama, then=quantizers.int4_weights), 16),
    ],
}

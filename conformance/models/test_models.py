"""Small versions of five model families each run as one segment."""

from functools import partial

import torch

from refcompiler.testing import zoo
from refcompiler.testing.cases import Cases, Dynamic, Guarded, Net, Random

from ..common import FLOATS

cases = Cases("models", one_frontend=True)

BLOCKS = [(3, 16, 16, True, False, 1), (5, 32, 24, False, True, 2), (3, 48, 24, True, True, 1)]
TRANSFORMER = {"width": 32, "heads": 2, "depth": 2}
BATCH = Dynamic(1, 2, 4)


def images(dtype, dynamic, sizes=(32, 32)):
    return Random(BATCH, 3, *sizes, dtype=dtype) if dynamic else Random(2, 3, 32, 32, dtype=dtype)


def tokens(dtype, dynamic):
    shape = (BATCH, Dynamic(1, 12, 24)) if dynamic else (2, 12)
    return Random(*shape, dtype=torch.int64, within=(0, 8), then=keep_first)


def keep_first(ids):
    """Make the first token a real one: 0 is padding, and all padding has no defined result."""
    ids[:, 0] = 1
    return ids


any_size = partial(images, sizes=(Guarded(24, 32, 49), Guarded(24, 32, 40)))
MODELS = {
    "resnet": (partial(zoo.ResNet, (2, 1), 8, 10), any_size),
    "mobilenet": (partial(zoo.MobileNet, BLOCKS, 32, 10), any_size),
    "vit": (partial(zoo.ViT, 32, 8, **TRANSFORMER, classes=10), images),
    "bert": (partial(zoo.Bert, 8, 32, **TRANSFORMER), tokens),
    "gpt2": (partial(zoo.GPT2, 8, 32, **TRANSFORMER), tokens),
}
TIERS = {
    **{f"{name}/static/float16": "quick" for name in MODELS},
    **{f"{name}/static/float32": "standard" for name in MODELS},
    **dict.fromkeys(
        ["bert/static/bfloat16", "bert/dynamic/float16", "resnet/dynamic/float16"], "standard"
    ),
}
for name, (build, inputs) in MODELS.items():
    for dtype in FLOATS:
        for shapes in ("static", "dynamic"):
            label = f"{name}/{shapes}/{dtype}".replace("torch.", "")
            cases.add(
                label,
                Net(build, dtype),
                inputs(dtype, shapes == "dynamic"),
                segments=1,
                tier=TIERS.get(label, "full"),
            )

FULL_SIZE = {
    "resnet-50": (zoo.ResNet, Random(1, 3, 224, 224)),
    "mobilenet-v3-large": (zoo.MobileNet, Random(1, 3, 224, 224)),
    "vit-b-16": (zoo.ViT, Random(1, 3, 224, 224)),
    "bert-base": (zoo.Bert, Random(1, 128, dtype=torch.int64, within=(1, 30000))),
    "gpt2-small": (zoo.GPT2, Random(1, 128, dtype=torch.int64, within=(0, 50000))),
}
for name, (build, inputs) in FULL_SIZE.items():
    cases.add(f"{name}/float32", Net(build), inputs, segments=1, tier="full")

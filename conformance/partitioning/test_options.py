"""Builder and runtime options keep the results correct, and have their documented effect."""

import torch
from torch import nn

from refcompiler.testing.cases import Cases, Net, Random

from ..common import quick_if

cases = Cases("options")


def network():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(144, 32),
    )


OPTIONS = {
    "optimization_level": [0, 1, 3, 5],
    "max_aux_streams": [0, 4],
    "workspace_size": [1 << 24],
    "version_compatible": [True],
    "hardware_compatible": [True],
    "use_fp32_acc": [True],
    "use_python_runtime": [True, False],
    "use_explicit_typing": [True],
    "use_cuda_graphs": [False],
    "enable_experimental_decompositions": [True],
    "require_full_compilation": [True],
    "debug": [True],
}
for option, values in OPTIONS.items():
    for value in values:
        usual = quick_if(option == "version_compatible")
        for dtype, tier in ((torch.float32, "full"), (torch.float16, usual)):
            cases.add(
                f"{option}={value}/{dtype}",
                Net(network, dtype),
                Random(2, 3, 8, 8, dtype=dtype),
                options={option: value},
                segments=1,
                tier=tier,
            )

cases.add(
    "all-together",
    Net(network),
    Random(2, 3, 8, 8),
    options={option: values[-1] for option, values in OPTIONS.items()},
    segments=1,
)
cases.add("dryrun", Net(network), Random(2, 3, 8, 8), options={"dryrun": True})

# With these options the error bounds allow no TF32 (`disable_tf32`) or no half-precision
# accumulation (`use_fp32_acc`), whatever the adapter declares.
MATMULS = {
    "matmul": lambda dtype: (
        torch.matmul,
        Random(64, 4096, dtype=dtype),
        Random(4096, 64, dtype=dtype),
    ),
    "linear": lambda dtype: (
        Net(lambda: nn.Linear(4096, 64), dtype),
        Random(64, 4096, dtype=dtype),
    ),
    "convolution": lambda dtype: (
        Net(lambda: nn.Conv2d(512, 32, 3), dtype),
        Random(2, 512, 10, 10, dtype=dtype),
    ),
    "attention": lambda dtype: (
        nn.functional.scaled_dot_product_attention,
        *[Random(1, 2, 64, 64, dtype=dtype)] * 3,
    ),
}
for name, make in MATMULS.items():
    tier = quick_if(name == "matmul")
    exact = {"options": {"disable_tf32": True}, "may_fall_back": True}
    cases.add(f"disable_tf32/{name}", *make(torch.float32), **exact, tier=tier)
    cases.add(
        f"use_fp32_acc/{name}",
        *make(torch.float16),
        options={"use_fp32_acc": True},
        segments=1,
        tier=tier,
    )

cases.add(
    "use_fp32_acc/sum-passes-float16-range",
    torch.matmul,
    torch.tensor([1000.0, -1000.0]).repeat_interleave(128).repeat(64, 1).half(),
    torch.ones(256, 64).half(),
    options={"use_fp32_acc": True},
    segments=1,
)
cases.add(
    "disable_tf32/leaves-float16-alone",
    Net(network, torch.float16),
    Random(2, 3, 8, 8, dtype=torch.float16),
    options={"disable_tf32": True},
    segments=1,
)
cases.add(
    "freeze_weights=False",
    Net(network),
    Random(2, 3, 8, 8),
    options={"freeze_weights": False},
    segments=1,
)

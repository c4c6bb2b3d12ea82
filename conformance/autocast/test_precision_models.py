"""Autocast combined with `torch.autocast` regions and graph breaks, and on whole models."""

from functools import partial

import torch
from torch import bfloat16, float16, float32, nn

from refcompiler.testing.cases import Cases, Net, Random

from ..models.test_models import MODELS
from .shared import IMAGE, LOW, WIDE, Named, X, add_to, normed

cases = Cases("precision", one_frontend=True)
add = partial(add_to, cases)

# A torch.autocast region has the dtypes that PyTorch gives it on that device.


class Regions(nn.Module):
    def __init__(self, outer, inner=None):
        super().__init__()
        self.outer, self.inner = outer, inner
        self.before, self.first, self.second = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        x = self.before(x)
        with torch.autocast(**{"device_type": x.device.type, **self.outer}):
            first = self.first(x)
            if self.inner is None:
                second = self.second(x)
            else:
                with torch.autocast(x.device.type, **self.inner):
                    second = self.second(x)
            mixed, logarithm = first + x, (first.abs() + 1).log()
        return first, second, mixed, logarithm, first * second


REGIONS = {
    "float16": ({"dtype": float16},),
    "bfloat16": ({"dtype": bfloat16},),
    "float32": ({"dtype": float32},),
    "disabled": ({"enabled": False},),
    "disabled-inside": ({"dtype": float16}, {"enabled": False}),
    "enabled-inside": ({"enabled": False}, {"dtype": bfloat16}),
    "other-dtype-inside": ({"dtype": bfloat16}, {"dtype": float16}),
    "inherited-inside": ({"dtype": float16}, {}),
    "cpu-only": ({"device_type": "cpu", "dtype": bfloat16},),
}
for name, arguments in REGIONS.items():
    add(
        f"region/{name}",
        Net(partial(Regions, *arguments)),
        X,
        outputs=[None] * 4 + [LOW],
        segments=1,
    )


class WorkedExample(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.relu1, self.pool1 = (
            nn.Conv2d(3, 8, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
        self.conv2, self.relu2, self.pool2 = (
            nn.Conv2d(8, 16, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
        self.flatten, self.fc1 = nn.Flatten(), nn.Linear(16 * 8 * 8, 10)

    def forward(self, x):
        values = [x]
        for layer in (
            self.conv1,
            self.relu1,
            self.pool1,
            self.conv2,
            self.relu2,
            self.pool2,
            self.flatten,
        ):
            values.append(layer(values[-1]))
        with torch.autocast(x.device.type, dtype=float16):
            scores = self.fc1(values[-1])
            return *values, scores, torch.log(torch.abs(scores) + 1)


PICTURES = torch.randn(7, 3, 32, 32, generator=torch.Generator().manual_seed(0))
add(
    "worked-example",
    Net(WorkedExample),
    Random(8, 3, 32, 32),
    outputs=[float32, float32, float32, LOW, LOW, float32, LOW, float32, float16, None],
    rules={
        "excluded_nodes": {"^conv1$", "relu"},
        "excluded_ops": {"torch.ops.aten.flatten.using_ints"},
        "calibration_dataloader": PICTURES.split(2),
    },
    lows=[bfloat16],
    segments=1,
    quick=True,
)

# Under torch.compile, code after a graph break must still see the model's own dtypes.


class Interrupted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        x = self.first(x)
        torch._dynamo.graph_break()
        return self.second(x)


add("graph-break/last-graph-is-low", Net(Interrupted), X, outputs=[LOW], breaks_graph=True)
add(
    "graph-break/in-a-submodule",
    Net(lambda: nn.Sequential(Interrupted(), nn.Linear(16, 4))),
    X,
    outputs=[float32],
    breaks_graph=True,
)
# Whole models, `enabled_precisions`, and the error budget.

for name, (build, inputs) in MODELS.items():
    add(
        f"models/{name}",
        Net(build),
        inputs(float32, False),
        outputs=[LOW] * (2 if name == "bert" else 1),
        segments=1,
    )

KEEPS_DTYPES = {
    "float32-model": (Net(Named), IMAGE),
    "float16-model": (Net(Named, float16), Random(2, 4, 8, 8, dtype=float16)),
    "views": (lambda x: (x[0], (y := x.sin()), y.T), X),
    "overflow": (Net(normed), WIDE),
}
for name, (model, *args) in KEEPS_DTYPES.items():
    for label, precisions in {"half": {float16}, "float+bfloat16": {float32, bfloat16}}.items():
        options = {"enabled_precisions": precisions}
        cases.add(f"enabled_precisions/{label}/{name}", model, *args, options=options, segments=1)


class Sensitive(nn.Module):
    """No value is large enough for the range rule, but `+ 400 - 400` cancels in half precision."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return self.second((self.first(x) + 400) - 400)


for low, tolerance in ((float16, 1e-2), (bfloat16, 2e-2)):
    cases.add(
        f"budget/cancellation/{low}",
        Net(Sensitive),
        PICTURES[0, 0, :4, :16],
        options={"autocast_tolerance": tolerance, "autocast_low_precision_type": low},
        output_dtypes=[low],
        protected=True,
        segments=1,
    )

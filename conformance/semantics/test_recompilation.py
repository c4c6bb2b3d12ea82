"""What differs between two compilations, and is easily left out of a cache's key."""

import torch
import torch.nn.functional as F
from parameterized import parameterized
from torch import nn

from refcompiler.testing.contracts import Contract

# The source of a model, and what stands in its gap in turn.
LOOKALIKES = {
    "factor": ("x * {}", [0.5, 0.5001, -1, -2]),  # in Python, -1 and -2 have one hash
    "kind_of_number": ("(x > 0) * {}", [1, 1.0, True]),
    "sign_of_zero": ("1 / (x.abs() * {}) > 0", [0.0, -0.0]),
    "keyword": ("torch.add(x, x.T, alpha={})", [2, 3]),
    "string": ("F.pad(x, (2, 2), {!r})", ["reflect", "replicate"]),
    "dtype": ("(x * 3).to({})", [torch.int32, torch.bool]),
    # The element is one that a printed tensor leaves out.
    "literal": ("x[0, 0] * x.new_tensor([1] * 600 + [{}] + [1] * 600)", [2, 3]),
}


def model_of(source):
    """Each has its own code, or Dynamo would turn a number that changes into an input."""
    forward = eval(f"lambda self, x: {source}", {"torch": torch, "F": F})
    return type("Lookalike", (nn.Module,), {"forward": forward})()


class Recompilation(Contract):
    area = "calls"
    requirement = "7.2"

    def setUp(self):
        self.x = torch.randn(4, 4, device=self.device)

    @parameterized.expand(LOOKALIKES)
    def test_models_differ_only_in(self, name):
        source, choices = LOOKALIKES[name]
        for model in map(model_of, map(source.format, choices)):
            self.assert_agrees(self.compile(model, self.x), model, self.x)

    def test_attribute_changes(self):
        model = nn.LeakyReLU(0.5)
        compiled = self.compile(model, self.x)
        for slope in (0.5, 0.25, -2.0, 0.5):
            model.negative_slope = slope
            self.assert_agrees(compiled, model, self.x)

    def test_training_mode_changes(self):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(self.device).eval()
        compiled = self.compile(model, self.x)
        for is_training in (False, True, False):
            self.assert_agrees(compiled, model.train(is_training), self.x)

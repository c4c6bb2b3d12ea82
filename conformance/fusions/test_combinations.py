"""Templates in which every choice of one argument, size or layout meets every choice of another."""

from pathlib import Path

import torch

from refcompiler.testing.cases import Cases
from refcompiler.testing.templates import bundles, parsing
from refcompiler.testing.templates.bundles import Axis
from refcompiler.testing.templates.programs import Setting

from ..common import to_full_tier

cases = Cases("combinations", one_frontend=True)
TEMPLATES = parsing.read(Path(__file__).with_name("combinations"))

for template in TEMPLATES:
    bundles.add(cases, template, "float32", Axis(values=("normal", "negative")))
    if "float32_only" not in template.flags:
        bundles.add(cases, template, "float16", Axis([Setting(torch.float16)]))

to_full_tier(
    cases,
    """classification-losses indexed-writes moves-at-changing-sizes negative-nans
    wide-and-rounded-changing-numbers""",
    "/float32",
)
to_full_tier(cases, "attentions normalisations transposed-convolutions", "/float16")

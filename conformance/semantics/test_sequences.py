"""Programs in which order matters: in-place ops, views, state, and what changes between calls."""

from pathlib import Path

import torch

from refcompiler.testing.cases import Cases
from refcompiler.testing.templates import bundles, parsing
from refcompiler.testing.templates.bundles import Axis
from refcompiler.testing.templates.programs import Setting

from ..common import to_full_tier

cases = Cases("sequences", one_frontend=True)
TEMPLATES = parsing.read(Path(__file__).with_name("templates"))

for template in TEMPLATES:
    bundles.add(cases, template, "float32", Axis(changes=True))
    if "integers" in template.flags:
        bundles.add(cases, template, "int64", Axis([Setting(torch.int64)], changes=True), "full")

to_full_tier(
    cases,
    """changing-image-sizes changing-sizes-times-fractions found-then-indexed
    random-fills-of-views reduced-losses selected-then-read unaligned-writes""",
    "/float32",
)

"""The patterns that compilers rewrite, and each single change that makes the rewrite illegal."""

from pathlib import Path

import torch

from refcompiler.testing.cases import Cases
from refcompiler.testing.templates import bundles, parsing
from refcompiler.testing.templates.bundles import Axis
from refcompiler.testing.templates.programs import VIEW_LAYOUTS, Setting

from ..common import to_full_tier

cases = Cases("rewrites", one_frontend=True)
TEMPLATES = parsing.read(Path(__file__).with_name("templates"))

VALUES = ("normal", "negative", "positive", "ties")
NEAR_MISSES = Axis(values=VALUES, changes=True, other_readers=True)
LAYOUTS = Axis([Setting(layout=name) for name in VIEW_LAYOUTS])
SPECIAL = Axis(values=("nan", "infinite"), changes=True)


def in_dtypes(*dtypes, values=VALUES):
    return Axis([Setting(dtype) for dtype in dtypes], values, changes=True)


for template in TEMPLATES:
    is_layer = "layer" in template.flags
    bundles.add(cases, template, "float32", NEAR_MISSES)
    bundles.add(cases, template, "layouts", LAYOUTS, "full")
    if template.uses("W"):
        bundles.add(cases, template, "more-twins", Axis(changes=True, twins=True), "full")
        if is_layer:
            bundles.add(cases, template, "twins", Axis(twins=True))
    if "special" in template.flags:
        bundles.add(cases, template, "special", SPECIAL)
    if "integers" in template.flags:
        values = ("normal", "negative", "wide")
        bundles.add(cases, template, "integers", in_dtypes(torch.int64, torch.uint8, values=values))
    if "float32_only" not in template.flags:
        tier = "standard" if is_layer else "full"  # some of their fusions exist only for halves
        bundles.add(cases, template, "float16-patterns", Axis([Setting(torch.float16)]), tier)
        for dtype in ("float16", "bfloat16"):
            bundles.add(cases, template, dtype, in_dtypes(getattr(torch, dtype)), "full")

to_full_tier(
    cases,
    """many-siblings/float32 concatenated-and-read/float32 split-then-join/float32
    constant-chains/integers long-reduction-then-move/float32""",
)

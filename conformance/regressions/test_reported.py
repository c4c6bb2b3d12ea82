"""Templates for the classes of fault in public bug reports. Each cites the reports behind it."""

from pathlib import Path

from refcompiler.testing.cases import Cases
from refcompiler.testing.templates import bundles, parsing
from refcompiler.testing.templates.bundles import Axis

from ..common import to_full_tier

cases = Cases("reported", one_frontend=True)
TEMPLATES = parsing.read(Path(__file__).with_name("templates"))

for template in TEMPLATES:
    bundles.add(cases, template, "float32", Axis(values=("normal", "ties"), changes=True))
    if "special" in template.flags:
        bundles.add(cases, template, "special", Axis(values=("nan", "infinite"), changes=True))

to_full_tier(cases, "reversed-repeats-at-changing-sizes/float32 layer-move-layer/float32")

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

to_full_tier(
    cases,
    """attention-lookalikes attention-on-moved-operands attention-over-many-sequences
    attention-with-few-queries bicubic-samples-outside broadcasts-around-reductions
    changing-float-in-two-roles changing-sizes-in-moves changing-sizes-in-nested-division
    changing-windows channels-last-layers edges-of-windows independent-neighbours
    indexed-write-to-a-concatenation layer-epilogues layer-move-layer layers-on-parts-of-tensors
    masks-after-a-layer merged-reductions norms-with-odd-scales partial-scatters
    pieces-left-in-place ranks-around-products reductions-in-tiles resampled-single-pixel
    reversed-repeats-at-changing-sizes rotation-written-to-a-cache sampling-thin-images
    searches-scans-and-sorts-in-chains separated-indices-and-short-masks
    sibling-slices sliced-boundaries splits-that-do-not-cancel wide-geometry windows-past-the-edge
    windows-with-odd-geometry""",
    "/float32",
)

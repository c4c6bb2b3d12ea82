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
    changing-float-in-two-roles changing-sizes-as-numbers changing-sizes-in-moves
    changing-sizes-in-nested-division changing-windows channels-last-layers
    constants-and-bytes-in-the-wrong-dtype crop-then-window edges-of-windows
    independent-neighbours indexed-write-to-a-concatenation integer-rules-with-hidden-premises
    layer-epilogues layer-move-layer layers-on-parts-of-tensors masks-after-a-layer
    merged-reductions norms-with-odd-scales partial-scatters pattern-drops-an-operand
    pieces-left-in-place ranks-around-products reductions-in-company reductions-in-tiles
    resampled-single-pixel reversed-repeats-at-changing-sizes rewritten-fills
    rotation-written-to-a-cache sampling-thin-images searches-scans-and-sorts-in-chains
    segment-totals-read-back separated-indices-and-short-masks shortcuts-for-moderate-values
    shuffles-between-kernels sibling-slices sliced-boundaries sliding-state
    splits-that-do-not-cancel twins-on-one-operand two-branches-of-one-value wide-geometry
    windows-past-the-edge windows-with-odd-geometry write-to-part-of-selected-cache""",
    "/float32",
)

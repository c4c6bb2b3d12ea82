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
    """antialiased-in-two-passes attention-lookalikes attention-on-moved-operands
    attention-over-many-sequences attention-with-few-queries bicubic-samples-outside
    branches-of-backward-formulas broadcasts-around-reductions changing-float-in-two-roles
    changing-numbers-in-gradients changing-sizes-as-numbers changing-sizes-in-moves
    changing-sizes-in-nested-division changing-windows channels-last-layers crop-then-window
    edges-of-windows fused-attention-and-rotations gradients-at-exact-points
    gradients-of-copies-and-writes gradients-of-device-layers gradients-of-distances-and-spectra
    gradients-of-many-repeats gradients-of-partial-norms gradients-of-sparse-convolutions
    gradients-of-token-losses gradients-of-uneven-attention gradients-of-windows-and-samples
    independent-neighbours indexed-write-to-a-concatenation integer-rules-with-hidden-premises
    kernels-for-changing-sizes layer-epilogues layer-move-layer layers-after-a-trivial-call
    layers-on-parts-of-tensors masks-after-a-layer merged-reductions norms-with-odd-scales
    partial-scatters past-a-change-of-method pieces-left-in-place products-written-as-sums
    ranks-around-products recurrent-weights-by-position reductions-in-company
    reductions-in-tiles resampled-single-pixel reversed-repeats-at-changing-sizes
    rewritten-fills rotation-written-to-a-cache sampling-thin-images scatters-typed-by-width
    searches-scans-and-sorts-in-chains segment-totals-read-back
    separated-indices-and-short-masks shortcuts-for-moderate-values
    shortcuts-that-hold-for-one-size shuffles-between-kernels sibling-slices
    sizes-taken-for-others sliced-boundaries sliding-state splits-that-do-not-cancel
    stale-extents-after-a-move states-of-stacked-lstms twins-on-one-operand
    two-branches-of-one-value updates-that-overlap wide-geometry window-bounds-in-floats
    windows-and-blocks-of-images windows-chosen-by-arithmetic windows-past-the-edge
    windows-with-odd-geometry write-to-part-of-selected-cache""",
    "/float32",
)

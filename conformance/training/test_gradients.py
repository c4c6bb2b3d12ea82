"""The gradients of inputs and weights, for single ops, rewritten patterns and small models."""

import dataclasses
import functools
import re
import unittest

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from refcompiler.testing import opinfo
from refcompiler.testing.cases import Cases, Dynamic, Net, Random
from refcompiler.testing.sweeps import arguments, surroundings, variations
from refcompiler.testing.sweeps.variations import Variation
from refcompiler.testing.templates import bundles
from refcompiler.testing.templates.bundles import Axis
from refcompiler.testing.templates.programs import Setting

from ..fusions import test_combinations, test_pairs, test_rewrites
from ..models.test_models import MODELS
from ..numerics import test_sizes
from ..ops import opinfo_index, test_mixtures, test_operands, test_opinfo, test_sweeps
from ..regressions import test_reported
from ..semantics import test_nested_graphs, test_sequences

cases = Cases("training")

QUICK = {"linear", "layer-norm", "softmax", "activations", "attention-scale"}
# AOTAutograd itself gets the gradients of these templates and ops wrong, as docs/faults.md shows.
# They would fail nearly every backend for that one fault, so they are in the full tier.
WRONG_IN_PYTORCH = {
    "read-then-write",
    "state-read-through-a-view-then-written",
    "as_strided",
    "unfold",
}
# Ties and zeros are where a derivative has a convention to follow.
ONE_OP = Axis(values=("normal", "ties"), changes=True, training=True)
PATTERN = Axis(changes=True, training=True)
STRIDED = Axis(
    [Setting(layout="transposed"), Setting(layout="expanded"), Setting(size=67)], training=True
)

for templates, axes in (
    (test_operands.TEMPLATES, {"operands": ONE_OP, "layouts": STRIDED}),
    (test_operands.ARGUMENTS, {"arguments": PATTERN}),
    (test_operands.SPECIALISED, {"specialised": PATTERN}),
    (test_sizes.TEMPLATES, {"sizes": PATTERN}),
    (test_rewrites.TEMPLATES, {"rewrites": PATTERN}),
    (test_pairs.TEMPLATES, {"pairs": PATTERN}),
    (test_combinations.TEMPLATES, {"combinations": PATTERN}),
    (test_sequences.TEMPLATES, {"sequences": PATTERN}),
    (test_reported.TEMPLATES, {"reported": PATTERN}),
):
    for template in templates:
        for name, axis in axes.items() if "no_gradients" not in template.flags else ():
            is_full = axis is STRIDED or template.name in WRONG_IN_PYTORCH
            tier = "full" if is_full else "quick" if template.name in QUICK else "standard"
            bundles.add(cases, template, name, axis, tier)

for name, (build, inputs) in MODELS.items():
    tier = "quick" if name == "gpt2" else "standard"
    cases.add(f"models/{name}", Net(build), inputs(torch.float32, False), tier=tier, training=True)
cases.add(
    "models/dynamic-batch",
    Net(lambda: torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))),
    Random(Dynamic(3, 5, 9), 8),
    training=True,
)
for name, function in test_nested_graphs.SCOPES.items():
    cases.add(f"scopes/{name}", function, Random(4, 4), Random(4, 4), training=True)


def scaled_by_written_buffers(x, y):
    """Equal expressions are merged in a graph that has gradients. These two buffers must not be."""
    first, second = torch.ones_like(x), torch.ones_like(x)
    test_nested_graphs.exchange([first, second], None)
    return x * first + y * second


def dropped_twice(x, y):
    """The backward pass draws the mask again. If it is the same, no gradient gets through."""
    kept = checkpoint(lambda a: F.dropout(a.exp()).sin(), x, use_reentrant=False)
    stored = kept.detach() @ torch.eye(4, device=x.device)  # a product is not computed again
    return kept * (stored == 0) + x * y


OPERANDS = Random(4, 4), Random(4, 4)
# Dynamo's graph, if it is run as captured, draws another mask.
cases.add(
    "checkpointed-dropout", dropped_twice, *OPERANDS, may_fall_back=True, training=True, tier="full"
)
cases.add("custom-op", scaled_by_written_buffers, *OPERANDS, may_fall_back=True, training=True)

# The backward pass of `index_fill` can break the graph, which would split up the whole case.
NOT_SWEPT = {"index_fill", *WRONG_IN_PYTORCH}
SWEPT_AXES = "layouts channels-last offsets sizes 0-dim numbers scalars one-tensor".split()  # noqa: SIM905
SWEEPS = {axis: test_sweeps.AXES[axis] for axis in SWEPT_AXES}
SUMMED = [*map(surroundings.summed, [variations.unchanged(), variations.in_shape(6)])]
SWEEPS["summed"] = test_sweeps.Sweep(SUMMED[:1], test_sweeps.READS_MEMORY)
SWEEPS["summed-vector"] = test_sweeps.Sweep(SUMMED[1:], test_sweeps.NOT_RESIZED)
SWEEPS["frozen"] = test_sweeps.Sweep([*map(surroundings.partly_frozen, [True, False])])
SWEEPS |= {
    axis: test_sweeps.AXES[axis]
    for axis in (
        "broadcast",
        "negative-dims",
        "thresholds",
        "through-views",
        "signs",
        "negative-floats",
    )
}
SWEEPS["half-thresholds"] = SWEEPS["thresholds"]._replace(
    variations=[*map(arguments.on_its_own_numbers, [torch.float16, torch.bfloat16])],
    # PyTorch's own decompositions of these two round the threshold first.
    left_out=f"{SWEEPS['thresholds'].left_out}|softshrink|threshold",
)
# The decomposition of this loss gives its backward kernel a mask that it rejects.
SWEEPS["broadcast"] = SWEEPS["broadcast"]._replace(
    left_out=f"{test_sweeps.READS_MEMORY}|multilabel_margin"
)
SWEEPS["float16"] = test_sweeps.Sweep([Variation("float16", dtype_name="float16")], span=2)
# At zeros and ties a derivative follows a convention, and at large values it saturates.
SWEEPS["kinks"] = test_sweeps.AXES["values"]._replace(
    variations=[variations.on_values("ties", "whole", "wide")], span=4
)
for group, ops, axis, sweep in test_sweeps.by_group(SWEEPS):
    kept = [op for op in ops if op not in NOT_SWEPT]
    make = functools.partial(test_sweeps.make, kept, sweep, training=True)
    cases.defer(f"sweeps/{group}/{axis}", make, "standard", training=True)

# At a margin, PyTorch's decompositions of these losses take another gradient than its kernels.
# The backward passes of the next two break the graph. Eager has two formulas for the gradient of
# `prod`, and they disagree once the product is subnormal.
NOT_MIXED = "multi.*_margin|^take/|reduce.prod|^prod/half|/integers"
for op, family in test_mixtures.PAIRS:
    if op not in NOT_SWEPT and not re.search(NOT_MIXED, f"{op}/{family}"):
        make = functools.partial(test_mixtures.make, op, family, training=True)
        cases.defer(f"mixtures/{test_mixtures.name_of(op, family)}", make, "full", training=True)


def differentiated(op_name, name, case_id, device):
    case = test_opinfo.make(op_name, "float32", name, case_id, device)
    if case.observe or not opinfo.database()[op_name].supports_autograd:
        raise unittest.SkipTest("its result has no gradient, or is partly unspecified")
    case = dataclasses.replace(case, training=True)
    if why := bundles.why_eager_rejects(case, device):
        raise unittest.SkipTest(f"eager cannot differentiate it: {why}")
    return case


for op_name, by_dtype in opinfo_index.read()[1].items():
    usual = () if op_name in WRONG_IN_PYTORCH else test_opinfo.standard(op_name, by_dtype)
    for name in by_dtype.get("float32", ()):
        cases.defer(
            f"opinfo/{op_name.replace('nn.functional.', 'F.')}/{name}",
            functools.partial(differentiated, op_name, name),
            "standard" if ("float32", name) in usual else "full",
            training=True,
        )

"""Every OpInfo op along each axis: layouts, sizes, values, dtypes and what surrounds the op."""

import bisect
import functools
import re
from collections import defaultdict
from typing import NamedTuple

import torch

from refcompiler.testing import opinfo, sweeps
from refcompiler.testing.cases import Cases, Guarded
from refcompiler.testing.sweeps import in_dtype, in_layouts, on_values, resized

from . import opinfo_index, test_opinfo

cases = Cases("sweeps", one_frontend=True)

# The ops that an axis leaves out, as regular expressions.
UNINITIALISED = "empty|^resize"
SYNONYMS = r"^__r|^m?H$|^mT$|^trapz|^vdot|^true_divide|upsample_(bi|ne)|^unsafe_|\.unbiased"
READS_MEMORY = "as_strided"  # its result depends on more than its operand's values
NOT_FUNCTIONALIZED = "polygamma"  # AOTAutograd refuses its in-place form
RESHAPES = "squeeze|^t$|^transpose$"  # in place, `state/reshapes-an-input` checks these
CASTS_TO_INTEGERS = "^(byte|char|short|int|long)$"  # undefined outside the integer's range
# With indices that are drawn afresh, these would write twice to one place, or be invalid.
NEEDS_ITS_INDICES = "^(scatter|put|index_copy|index_put)$|unpool|embedding_bag|multilabel_margin"
WRAPS_AROUND = "pad.circular"  # after a crop to nothing, eager returns uninitialised memory
NOT_RESIZED = f"{NEEDS_ITS_INDICES}|{READS_MEMORY}|{WRAPS_AROUND}"
# Only for these does PyTorch specify a result on all values.
ELEMENTWISE_AND_REDUCTIONS = ("UnaryUfuncInfo", "BinaryUfuncInfo", "ReductionOpInfo")


class Sweep(NamedTuple):
    tier: str
    variations: list[sweeps.Variation]
    left_out: str | None = None
    kinds: tuple[str, ...] = ()  # the classes of OpInfo that it takes; by default, all


LAYOUTS = [("transposed", "transposed"), ("channel_slice", "stepped"), ("offset", "sliced")]
AXES = {
    "layouts": Sweep("standard", [in_layouts(*pair) for pair in LAYOUTS], READS_MEMORY),
    "in-place": Sweep(
        "standard",
        [in_layouts("stepped", None, in_place=True)],
        f"{READS_MEMORY}|{NOT_FUNCTIONALIZED}|{RESHAPES}",
    ),
    "sizes": Sweep("standard", [resized(-1, 67), resized(0, 1)], NOT_RESIZED),
    "values": Sweep(
        "standard",
        [on_values("ties", "wide", "tiny", "large-mean")],
        CASTS_TO_INTEGERS,
        ELEMENTWISE_AND_REDUCTIONS,
    ),
    "special": Sweep(
        "standard", [on_values("nan", "infinite")], CASTS_TO_INTEGERS, ELEMENTWISE_AND_REDUCTIONS
    ),
    "short-integers": Sweep("standard", [in_dtype(torch.int8), in_dtype(torch.uint8)]),
    "float64": Sweep("standard", [in_dtype(torch.float64)]),
    "constants": Sweep("standard", [sweeps.as_constants()], READS_MEMORY),
    "transposes": Sweep(
        "standard",
        [*map(sweeps.between_transposes, [sweeps.unchanged(), resized(-1, 1)])],
        NOT_RESIZED,
    ),
    "more-sizes": Sweep("full", [resized(-1, 1031), resized(0, 67)], NOT_RESIZED),
    "dynamic": Sweep("full", [resized(-1, Guarded(6, 11, 20))], NOT_RESIZED),
}

# A case has the ops from one of these names up to the next. They are fixed, so that a case keeps
# its id when the index gains an op.
STARTS = """
    T alias_copy asinh bmm column_stack diag dstack flatten gather index_reduce kthvalue log2 matmul
    msort new_full nn.functional.binary nn.functional.elu nn.functional.interpolate
    nn.functional.max_pool nn.functional.normalize nn.functional.relu6 nonzero_static remainder
    scatter sin special.log sub topk unsqueeze
""".split()  # noqa: SIM905
INDEX = opinfo_index.read()[1]
GROUPS = defaultdict(list)
for op in INDEX:
    if not re.search(f"{UNINITIALISED}|{SYNONYMS}", op):
        start = STARTS[max(bisect.bisect(STARTS, op) - 1, 0)]
        GROUPS[f"from-{start.replace('nn.functional.', 'F.')}"].append(op)


def observer_for(op_name, sample):
    observer = test_opinfo.OBSERVERS.get(op_name)
    return observer and observer(sample)


def make(op_names, sweep, case_id, device, training=False):
    names = {
        op: INDEX[op]
        for op in op_names
        if not (sweep.left_out and re.search(sweep.left_out, op))
        and (not sweep.kinds or type(opinfo.database().get(op)).__name__ in sweep.kinds)
    }
    return sweeps.bundle(names, sweep.variations, observer_for, case_id, device, training)


for group, ops in GROUPS.items():
    for axis, sweep in AXES.items():
        cases.defer(f"{group}/{axis}", functools.partial(make, ops, sweep), sweep.tier)

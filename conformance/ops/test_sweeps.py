"""Every OpInfo op along each axis: layouts, sizes, values, dtypes and what surrounds the op."""

import bisect
import dataclasses
import functools
import re
from collections import defaultdict
from typing import NamedTuple

import torch

from refcompiler.testing import opinfo
from refcompiler.testing.cases import Cases, Guarded
from refcompiler.testing.sweeps import arguments, bundles, surroundings, variations
from refcompiler.testing.sweeps.variations import (
    Variation,
    in_dtype,
    in_layouts,
    on_values,
    preferably_in_shape,
    resized,
    trivial,
    unchanged,
    with_one_operand_in,
    with_weights,
)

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
OVERLAPS = "^unfold$"  # AOTAutograd refuses a write to windows that overlap
TAKES_ENUMS = "grid_sampler"  # eager does not check that the number names a mode
# PyTorch's own tracing or decompositions give these another dtype or other aliases than eager.
TRACED_IN_OTHER_DTYPES = r"binary_cross_entropy$|huber|\.soft_margin|select_scatter|^index_fill"
TRACED_WITH_OTHER_ALIASES = "channel_shuffle|dropout"
# With `max_norm`, eager on CUDA takes a weight's row stride for its width.
RENORMALISES = ("nn.functional.embedding", "nn.functional.embedding_bag")
# Ops that few models use, and ops that are slow to compile and have templates of their own.
RARE = (
    r"^_[a-z]|^special|gamma|_copy$|_loss$|^[dhv](stack|split)|^index_reduce|^linalg.(vand|multi)"
    r"|quantile|^gradient|trapez|unpool|alpha_dropout|multi_head|block_diag|cartesian|unravel"
    r"|grid_sample|max_pool|(pool|transpose)3d|bicubic|[bt]r?ilinear|circular|instance_norm"
    r"|floor_|^remainder|^logcumsumexp"
)
# Only for these does PyTorch specify a result on all values.
ELEMENTWISE_AND_REDUCTIONS = ("UnaryUfuncInfo", "BinaryUfuncInfo", "ReductionOpInfo")


class Sweep(NamedTuple):
    variations: list[Variation]
    left_out: str | None = None
    kinds: tuple[str, ...] = ()  # the classes of OpInfo that it takes; by default, all
    tier: str = "standard"
    rare_ops: str = "full"  # the tier of the `RARE` ops


LAYOUTS = [("transposed", "transposed"), ("channel_slice", "stepped")]
FIRST, LAST = 0, -1  # among an op's operands
MIXED = [(torch.float64, LAST), (torch.int32, FIRST), (torch.int32, LAST)]
SCALARS = [(LAST, 0), (LAST, -2), (LAST, 1.5), (FIRST, 3)]
AXES = {
    "layouts": Sweep([in_layouts(*pair) for pair in LAYOUTS], READS_MEMORY, rare_ops="standard"),
    "channels-last": Sweep([variations.channels_last()], NOT_RESIZED, rare_ops="standard"),
    "offsets": Sweep([in_layouts("offset", "sliced")], READS_MEMORY, tier="full"),
    "in-place": Sweep(
        [in_layouts("stepped", None, in_place=True)],
        f"{READS_MEMORY}|{NOT_FUNCTIONALIZED}|{RESHAPES}",
        rare_ops="standard",
    ),
    "sizes": Sweep([resized(-1, 67), resized(0, 1)], NOT_RESIZED),
    "more-sizes": Sweep([resized(-1, 1031), resized(0, 67)], NOT_RESIZED, tier="full"),
    "dynamic": Sweep([resized(-1, Guarded(6, 11, 20))], NOT_RESIZED, tier="full"),
    "0-dim": Sweep([trivial("0-dim", lambda x: not x.dim())], tier="full"),
    "empty": Sweep([trivial("empty", lambda x: not x.numel())]),
    "values": Sweep(
        [on_values("ties", "wide", "tiny", "large-mean")],
        CASTS_TO_INTEGERS,
        ELEMENTWISE_AND_REDUCTIONS,
        rare_ops="standard",
    ),
    "special": Sweep(
        [on_values("nan", "infinite")],
        CASTS_TO_INTEGERS,
        ELEMENTWISE_AND_REDUCTIONS,
        rare_ops="standard",
    ),
    "bool": Sweep([Variation("bool", dtype_name="bool")]),
    "short-integers": Sweep([in_dtype(torch.int8), in_dtype(torch.uint8)]),
    "wide-integers": Sweep([variations.beyond_32_bits()]),
    "bfloat16": Sweep(
        [dataclasses.replace(resized(-1, 515), dtype_name="bfloat16")], NOT_RESIZED, tier="full"
    ),
    "float64": Sweep([in_dtype(torch.float64)]),
    "mixed-dtypes": Sweep([with_one_operand_in(*pair) for pair in MIXED], TRACED_IN_OTHER_DTYPES),
    "numbers": Sweep(
        arguments.with_changed_numbers(),
        f"{READS_MEMORY}|{TAKES_ENUMS}|{TRACED_WITH_OTHER_ALIASES}",
        tier="full",
    ),
    "scalars": Sweep([arguments.with_scalar(*pair) for pair in SCALARS], tier="full"),
    "one-tensor": Sweep([surroundings.on_one_tensor()], tier="full"),
    "weights": Sweep(
        [
            with_weights("float32"),
            with_weights("float32", first=True),
            with_weights("int32", zero_dim=True),
        ]
    ),
    "constants": Sweep([surroundings.as_constants()], READS_MEMORY),
    "transposes": Sweep(
        [*map(surroundings.between_transposes, [unchanged(), resized(-1, 1)])], NOT_RESIZED
    ),
    "fused": Sweep([surroundings.between_pointwise_ops(preferably_in_shape(9, 18))], NOT_RESIZED),
    "slices": Sweep(
        [surroundings.then_written(surroundings.on_slices())],
        f"{READS_MEMORY}|{TRACED_WITH_OTHER_ALIASES}|{OVERLAPS}",
    ),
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
NARROWING_CASTS = ["bfloat16", "float", "half"]
GROUPS = defaultdict(list, {"narrowing-casts": NARROWING_CASTS})
for op in INDEX:
    if not (re.search(f"{UNINITIALISED}|{SYNONYMS}", op) or op in NARROWING_CASTS):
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
        and not (device.type == "cuda" and sweep is AXES["layouts"] and op in RENORMALISES)
        and (not sweep.kinds or type(opinfo.database().get(op)).__name__ in sweep.kinds)
    }
    return bundles.bundle(names, sweep.variations, observer_for, case_id, device, training)


for group, ops in GROUPS.items():
    rare = [op for op in ops if re.search(RARE, op)]
    for axis, sweep in AXES.items():
        later = rare if sweep.rare_ops != sweep.tier else []
        usual = [op for op in ops if op not in later]
        cases.defer(f"{group}/{axis}", functools.partial(make, usual, sweep), sweep.tier)
        if later:
            cases.defer(f"{group}/rare/{axis}", functools.partial(make, later, sweep), "full")

"""Every OpInfo op along each axis: layouts, sizes, values, dtypes and what surrounds the op."""

import bisect
import dataclasses
import functools
import math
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

from ..common import to_full_tier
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
ELEMENTWISE = ("UnaryUfuncInfo", "BinaryUfuncInfo")
ELEMENTWISE_AND_REDUCTIONS = (*ELEMENTWISE, "ReductionOpInfo")
NOT_ELEMENTWISE = ("OpInfo", "ShapeFuncInfo", "ReductionOpInfo")
HAS_GEOMETRY = "conv|pool|interpolate|upsample|grid_sample"  # its integers are windows and strides
MOVES = r"^(diag|tri[lu]$|cat$|stack|roll|repeat|tile|flip$|index_select|gather|clone)|pad.constant"
# What models do to complex numbers, in rotary embeddings, state spaces and signal processing.
ON_COMPLEX = (
    r"^(abs|add|addmm|angle|bmm|cat|conj|conj_physical|cum(sum|prod)|div.no_rounding_mode|dot|eq|exp"
    r"|flip|gather|index_select|log|matmul|mean|mul|neg|pow|real|reciprocal|rsub|sgn|sqrt|square"
    r"|stack|sub|sum|var|where|linalg.vector_norm)$"
)
TAKES_FACTORS = "^(add|add[bmr].*|addc.*|baddbmm|index_add|lerp|masked_fill|r?sub)$"
MANY_RESULTS = "^(split|unbind)"  # one for each element or two of a long vector
HAS_TIES = "sort|median|^mode|kthvalue|topk"  # their indices are compared by what they select
# Beside the elementwise ops and reductions, these have one right result on NaN and infinity.
PROPAGATES_NAN = (
    r"^(add[cr]|aminmax|clamp|cum(sum|prod)|diff|dist|lerp|m(ax|in).reduction|norm)"
    r"|^(index|scatter)_(add|reduce)|^(masked_fill|where|outer|kron|trace|msort|dot|mv|mm|bmm)$"
    r"|softm|\.(gelu|glu|leaky_relu|hardswish|normalize|pad|avg_pool|(layer|rms)_norm|(mse|l1)_loss)"
)


class Sweep(NamedTuple):
    variations: list[Variation]
    left_out: str | None = None
    kinds: tuple[str, ...] = ()  # the classes of OpInfo that it takes; by default, all
    tier: str = "standard"
    splits_off_rare_ops: bool = True  # the `RARE` ops get cases of their own, in the full tier
    only: str = ""  # the ops that it takes, as a regular expression; by default, all
    requirement: str = ""  # one that its cases cite, beside those that the suite infers
    span: int = 1  # how many `GROUPS` make one case. An axis that suits few ops joins several.
    groups: str = ""  # those in its `tier`, as a regular expression. The rest are in the full tier.


full_sweep = functools.partial(Sweep, tier="full", splits_off_rare_ops=False)
LAYOUTS = [("transposed", "transposed"), ("channel_slice", "stepped")]
FIRST, LAST = 0, -1  # among an op's operands
MIXED = [(torch.float64, LAST), (torch.int32, FIRST), (torch.int32, LAST)]
SCALARS = [(LAST, 0), (LAST, -2), (LAST, 1.5), (FIRST, 3)]
# Where a formula cancels, saturates or overflows, and where a float is too large for an integer.
BANDS = [(-1e-7, 1e-7), (-20, -12), (12, 20), (90, 110), (-110, -90), (-5e9, 5e9), (1e20, 1e21)]
HALF_BANDS = [(-3, 3), (-1e-3, 1e-3), (-16, -11), (11, 16), (260, 900), (-6e4, 6e4)]
# Here `exp` overflows, but half of it does not.
BANDS += [(88.75, 89.4), (-89.4, -88.75)]
HALF_BANDS += [(11.1, 11.75), (-11.75, -11.1)]
# No divisor is 0, and no quotient overflows.
SIGNED = torch.tensor([-127, -8, -3, -1, 1, 2, 7, 8, 127], dtype=torch.int8)
UNSIGNED = torch.tensor([1, 2, 7, 8, 127, 128, 200, 255], dtype=torch.uint8)
PROMOTED = [
    (SIGNED[:, None], SIGNED),
    (UNSIGNED[:, None], SIGNED),
    (SIGNED.int(), 2.5),
    (UNSIGNED, torch.tensor(-3)),
    (SIGNED.long()[:, None], torch.tensor([True])),
]
AXES = {
    "layouts": Sweep(
        [in_layouts(*pair) for pair in LAYOUTS],
        READS_MEMORY,
        splits_off_rare_ops=False,
        groups="bmm|column_stack|diag|dstack|flatten|index_reduce|kthvalue|matmul|scatter|sub|topk",
    ),
    "channels-last": Sweep(
        [variations.channels_last()],
        NOT_RESIZED,
        splits_off_rare_ops=False,
        groups=r"bmm|gather|new_full|F\.",
    ),
    "offsets": full_sweep([in_layouts("offset", "sliced")], READS_MEMORY),
    "in-place": Sweep(
        [in_layouts("stepped", None, in_place=True)],
        f"{READS_MEMORY}|{NOT_FUNCTIONALIZED}|{RESHAPES}",
        splits_off_rare_ops=False,
    ),
    "through-views": Sweep(
        [surroundings.through_a_view()],
        f"{READS_MEMORY}|{NOT_FUNCTIONALIZED}|{RESHAPES}",
        splits_off_rare_ops=False,
        span=4,
    ),
    "sizes": Sweep([resized(-1, 67), resized(0, 1)], NOT_RESIZED, tier="full"),
    "more-sizes": full_sweep([resized(-1, 1031), resized(0, 67)], NOT_RESIZED),
    "dynamic": full_sweep([resized(-1, Guarded(6, 11, 20))], NOT_RESIZED),
    "0-dim": full_sweep([trivial("0-dim", lambda x: not x.dim())]),
    "empty": Sweep([trivial("empty", lambda x: not x.numel())]),
    "no-terms": Sweep(
        [resized(-1, 0), resized(0, 0)],
        kinds=("ReductionOpInfo",),
        splits_off_rare_ops=False,
        span=30,
    ),
    "no-rows": full_sweep(  # on no rows, eager's `pixel_unshuffle` forgets to change the shape
        [resized(0, 0)], f"{NOT_RESIZED}|pixel_unshuffle", ("OpInfo", "ShapeFuncInfo"), span=4
    ),
    "values": Sweep(
        [on_values("ties", "wide", "tiny", "large-mean")],
        CASTS_TO_INTEGERS,
        ELEMENTWISE_AND_REDUCTIONS,
        splits_off_rare_ops=False,
    ),
    "special": Sweep(
        [on_values("nan", "infinite")],
        CASTS_TO_INTEGERS,
        ELEMENTWISE_AND_REDUCTIONS,
        splits_off_rare_ops=False,
    ),
    "bool": Sweep([Variation("bool", dtype_name="bool")]),
    "short-integers": Sweep([in_dtype(torch.int8), in_dtype(torch.uint8)], groups="flatten|topk"),
    "wide-integers": Sweep([variations.beyond_32_bits()]),
    "bfloat16": full_sweep(
        [dataclasses.replace(resized(-1, 515), dtype_name="bfloat16")], NOT_RESIZED
    ),
    "half": Sweep(
        [Variation("bfloat16", dtype_name="bfloat16")], kinds=("OpInfo", "ShapeFuncInfo"), span=2
    ),
    "complex": Sweep(
        [variations.in_complex()], only=ON_COMPLEX, splits_off_rare_ops=False, span=10
    ),
    "conjugates": Sweep(
        [surroundings.on_conjugates()],
        only=f"{ON_COMPLEX}|^(mm|mv|baddbmm|outer|einsum)$",
        splits_off_rare_ops=False,
        span=10,
    ),
    "complex-numbers": Sweep(
        [arguments.with_complex_numbers()], only=TAKES_FACTORS, splits_off_rare_ops=False, span=30
    ),
    "float64": Sweep([in_dtype(torch.float64)], tier="full"),
    "moved-dtypes": Sweep(  # a device may store these as float32 and int32
        [in_dtype(torch.float64), in_dtype(torch.int16)],
        only=f"{MOVES}|^(take|put|where|masked_fill|(slice_|select_)?scatter|index_(put|copy)|__get)",
        splits_off_rare_ops=False,
        span=30,
    ),
    "mixed-dtypes": Sweep(
        [with_one_operand_in(*pair) for pair in MIXED], TRACED_IN_OTHER_DTYPES, tier="full"
    ),
    "numbers": full_sweep(
        arguments.with_changed_numbers(),
        f"{READS_MEMORY}|{TAKES_ENUMS}|{TRACED_WITH_OTHER_ALIASES}",
    ),
    "scalars": full_sweep([arguments.with_scalar(*pair) for pair in SCALARS]),
    "one-tensor": full_sweep([surroundings.on_one_tensor()]),
    "weights": Sweep(
        [
            with_weights("float32"),
            with_weights("float32", first=True),
            with_weights("int32", zero_dim=True),
        ],
        tier="full",
    ),
    "constants": Sweep([surroundings.as_constants()], READS_MEMORY),
    "transposes": full_sweep(
        [*map(surroundings.between_transposes, [unchanged(), resized(-1, 1)])], NOT_RESIZED
    ),
    "fused": Sweep(
        [surroundings.between_pointwise_ops(preferably_in_shape(9, 18))], NOT_RESIZED, tier="full"
    ),
    "slices": Sweep(
        [surroundings.then_written(surroundings.on_slices())],
        f"{READS_MEMORY}|{TRACED_WITH_OTHER_ALIASES}|{OVERLAPS}",
        groups="bmm|gather|scatter",
    ),
    "flips": Sweep(
        [surroundings.after_a_flip()], NOT_RESIZED, splits_off_rare_ops=False, only=MOVES, span=10
    ),
    "fills": Sweep([surroundings.on_a_fill()], READS_MEMORY, NOT_ELEMENTWISE, tier="full", span=2),
    "views": Sweep(surroundings.as_views(), f"{READS_MEMORY}|{TRACED_WITH_OTHER_ALIASES}", span=10),
    "broadcast": Sweep([variations.broadcast()], READS_MEMORY, tier="full", span=2),
    "long-vector": Sweep(
        [variations.as_long_vector(1031)], f"{NOT_RESIZED}|{MANY_RESULTS}", NOT_ELEMENTWISE, span=4
    ),
    "negative-dims": Sweep(
        [arguments.with_negative_dims()], f"{READS_MEMORY}|{HAS_GEOMETRY}", NOT_ELEMENTWISE, span=4
    ),
    "negative-floats": Sweep(  # eager does not check the sign of a probability or an epsilon
        [arguments.with_negated_floats()],
        f"{HAS_GEOMETRY}|dropout|rrelu|_norm|attention|entropy|embedding$|_bag",
        splits_off_rare_ops=False,
        span=15,
    ),
    "wide-numbers": Sweep(  # the last three would allocate that many elements
        [arguments.with_wide_number()],
        f"{READS_MEMORY}|{HAS_GEOMETRY}|local_response|mvlgamma|tensor_split",
        span=7,
    ),
    "int16-constants": Sweep(
        [surroundings.as_integer_constants(torch.int16)], None, ELEMENTWISE_AND_REDUCTIONS, span=7
    ),
    "float64-range": Sweep(
        [variations.beyond_float32()], CASTS_TO_INTEGERS, ELEMENTWISE_AND_REDUCTIONS, span=7
    ),
    "value-pairs": Sweep(
        [variations.on_all_pairs(0, -0.0, 1, -1, 0.5, -2, 3, math.inf, -math.inf, math.nan)],
        kinds=("BinaryUfuncInfo",),
        splits_off_rare_ops=False,
        span=10,
    ),
    "thresholds": Sweep(
        [arguments.on_its_own_numbers(torch.float32)], f"{HAS_GEOMETRY}|dropout|rrelu", span=10
    ),
    "siblings": Sweep(
        [arguments.beside_its_siblings()],
        f"{READS_MEMORY}|{TAKES_ENUMS}|{TRACED_WITH_OTHER_ALIASES}|{HAS_TIES}",
        tier="full",
        span=2,
    ),
    "equal-sizes": Sweep(
        [variations.with_equal_sizes()],
        f"{NOT_RESIZED}|{TRACED_WITH_OTHER_ALIASES}",
        NOT_ELEMENTWISE,
        tier="full",
        span=2,
    ),
    "magnitudes": Sweep(
        [variations.in_bands(torch.float32, *BANDS)],
        CASTS_TO_INTEGERS,
        ELEMENTWISE,  # a reduction may overflow in one order of its terms and not in another
        requirement="2.2",
        span=4,
    ),
    "float16-magnitudes": Sweep(
        [variations.in_bands(torch.float16, *HALF_BANDS)],
        f"{CASTS_TO_INTEGERS}|^prod",  # a product overflows in float32 too
        ELEMENTWISE_AND_REDUCTIONS,
        requirement="2.2",
        span=4,
    ),
    "more-special": Sweep(
        [on_values("nan", "infinite", "minus-infinity", "ties")],
        kinds=("OpInfo",),
        only=PROPAGATES_NAN,
        splits_off_rare_ops=False,
        span=10,
    ),
    "signs": Sweep(
        [variations.with_other_signs()],
        f"{READS_MEMORY}|{HAS_TIES}|sorted|bucketize|batch_norm|instance_norm|kl_div|poisson",
        ("OpInfo",),
        splits_off_rare_ops=False,
        tier="full",
        span=4,
    ),
    "one-element": Sweep(
        [variations.on_one_element(x, 1.5, 0, math.inf, -math.inf, math.nan) for x in [(), (1, 1)]],
        kinds=("OpInfo", "ReductionOpInfo"),
        only=f"{PROPAGATES_NAN}|^(sum|mean|prod|am(ax|in)|var|std|logsumexp)$|vector_norm",
        splits_off_rare_ops=False,
        span=10,
    ),
    "promotion": Sweep(
        [variations.on_operands(*pair) for pair in PROMOTED], kinds=("BinaryUfuncInfo",), span=4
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
        if re.search(sweep.only, op)
        and not (sweep.left_out and re.search(sweep.left_out, op))
        and not (device.type == "cuda" and sweep is AXES["layouts"] and op in RENORMALISES)
        and (not sweep.kinds or type(opinfo.database().get(op)).__name__ in sweep.kinds)
    }
    case = bundles.bundle(names, sweep.variations, observer_for, case_id, device, training)
    return dataclasses.replace(case, requirement=sweep.requirement)


def groups_of(sweep):
    """Joined groups have the name of their first."""
    if sweep.span == 1:
        return GROUPS
    names = [name for name in GROUPS if name.startswith("from-")]
    return {
        names[at]: [op for name in names[at : at + sweep.span] for op in GROUPS[name]]
        for at in range(0, len(names), sweep.span)
    }


def by_group(axes):
    """The cases of one group are neighbours, so that a worker draws its ops' samples once."""
    groups = {axis: groups_of(sweep) for axis, sweep in axes.items()}
    return [
        (group, groups[axis][group], axis, sweep)
        for group in GROUPS
        for axis, sweep in axes.items()
        if group in groups[axis]
    ]


for group, ops, axis, sweep in by_group(AXES):
    later = [op for op in ops if re.search(RARE, op) and sweep.splits_off_rare_ops]
    usual = [op for op in ops if op not in later]
    tier = sweep.tier if re.search(sweep.groups, group) else "full"
    cases.defer(f"{group}/{axis}", functools.partial(make, usual, sweep), tier)
    if later:
        cases.defer(f"{group}/rare/{axis}", functools.partial(make, later, sweep), "full")

to_full_tier(
    cases,
    """from-F.elu/through-views from-F.relu6/float16-magnitudes from-F.relu6/half
    from-F.relu6/long-vector from-F.relu6/negative-dims from-F.relu6/through-views
    from-F.relu6/views from-column_stack/long-vector from-column_stack/through-views
    from-gather/float16-magnitudes from-gather/through-views from-matmul/long-vector
    from-new_full/half from-nonzero_static/wide-numbers from-remainder/half""",
)

"""Every OpInfo op in programs that change its arguments, operands and neighbours all at once."""

import functools
import itertools
import math
import re

import torch

from refcompiler.testing import opinfo
from refcompiler.testing.cases import Cases
from refcompiler.testing.sweeps import mixtures
from refcompiler.testing.sweeps.mixtures import Family, Rules

from . import test_sweeps as sweeps

cases = Cases("mixtures", one_frontend=True)

FAMILIES = {
    "float32": Family("float32", [torch.float32], [torch.int32, torch.int64, torch.bool]),
    "half": Family("float32", [torch.float16, torch.bfloat16], [torch.float32]),
    "integers": Family(
        "int32",
        [torch.int32, torch.int64, torch.int8, torch.uint8, torch.bool],
        [torch.float32, torch.int64, torch.uint8, torch.bool],
    ),
}
SHARES = {"float32": 1, "half": 0.3, "integers": 0.4}  # of an op's count of programs
TRAINING_SHARE = 0.35
# The ops that bug reports name most often.
COMMON = (
    r"conv|pool2d|pad|interpolate|upsample|_norm$|softmax$|attention$|linear$|embedding|nll|entropy"
    r"|grid_sample|^(add|sub|mul|div\..*|pow|where|clamp|cat|stack|flip|roll|sum|mean|var|amax|argmax"
    r"|cumsum|m(ax|in)\.red.*|sort|topk|addmm|mm|bmm|matmul|gather|scatter.*|index_(add|put|select)"
    r"|__getitem__|slice.*|split|masked_.*|remainder|floor_divide|searchsorted|repeat.*)$"
)
LEFT_OUT = f"{sweeps.READS_MEMORY}|{sweeps.TRACED_WITH_OTHER_ALIASES}|^_unsafe|rrelu|multi_head"
LEFT_OUT += "|native_group_norm"  # eager reads its weights as if they were dense
# On infinity, `rms_norm` in eager gives zeros on the CPU and NaN on CUDA.
SPECIAL = f"^(?!.*rms_norm).*({sweeps.PROPAGATES_NAN}|{sweeps.MOVES})"
UNCHECKED_SIZES = "native_batch_norm|_batch_norm_with"  # eager accepts weights of any length
# Boundaries must be sorted, and `max_unpool` may write to one place twice, but only one value.
NEEDS_ITS_VALUES = f"{sweeps.CASTS_TO_INTEGERS}|^to$|sorted|bucketize|unpool"
POOLS_ADAPTIVELY = ("nn.functional.interpolate.area", "nn.functional.adaptive_avg_pool2d")
# Samples that eager accepts, but on which PyTorch disagrees with its own decompositions or devices.
AVOIDED = {
    **dict.fromkeys(sweeps.RENORMALISES, "max_norm|sparse=True"),
    # On CUDA, eager reads out of bounds if a single channel has a stride of its own.
    **dict.fromkeys(POOLS_ADAPTIVELY, r"^\d+x1x"),
    "addr": "^0d,",
    "index_add": r"\.bool.*alpha",
    "index_select": r"0d\.int",
    "nn.functional.scaled_dot_product_attention": r"attn_mask=\d.*is_causal=True",
}


def rules_for(op, share):
    kind = type(opinfo.database().get(op)).__name__
    is_common, is_rare = re.search(COMMON, op), re.search(sweeps.RARE, op)
    count = 50 if is_common else 5 if is_rare or kind == "UnaryUfuncInfo" else 15
    needs_its_indices = bool(re.search(f"{sweeps.NEEDS_ITS_INDICES}|{sweeps.WRAPS_AROUND}", op))
    return Rules(
        math.ceil(count * share),
        keeps_its_numbers=needs_its_indices or bool(re.search(sweeps.TAKES_ENUMS, op)),
        keeps_its_shapes=needs_its_indices or bool(re.search(UNCHECKED_SIZES, op)),
        keeps_its_values=bool(re.search(NEEDS_ITS_VALUES, op)),
        takes_special_values=kind in sweeps.ELEMENTWISE_AND_REDUCTIONS
        or bool(re.search(SPECIAL, op)),
        mixes_dtypes=not re.search(f"{sweeps.TRACED_IN_OTHER_DTYPES}|with_logits", op),
        in_place=not re.search(f"{sweeps.NOT_FUNCTIONALIZED}|{sweeps.RESHAPES}", op),
        avoids=AVOIDED.get(op),
    )


def name_of(op, family):
    return f"{op.replace('nn.functional.', 'F.')}/{family}"


def make(op, family, case_id, device, training=False):
    rules = rules_for(op, SHARES[family] * (TRAINING_SHARE if training else 1))
    return mixtures.bundle(
        op, rules, FAMILIES[family], sweeps.observer_for, case_id, device, training
    )


# A case has one op, so that a backend which refuses an op is still tested on all the others.
PAIRS = [
    (op, name)
    for group, ops in sweeps.GROUPS.items()
    for op, (name, family) in itertools.product(ops, FAMILIES.items())
    if group != "narrowing-casts"
    and family.source in sweeps.INDEX[op]
    and not re.search(LEFT_OUT, op)
]
for op, family in PAIRS:
    cases.defer(name_of(op, family), functools.partial(make, op, family), "full")

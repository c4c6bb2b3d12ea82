"""Every OpInfo op in programs that change its arguments, operands and neighbours all at once."""

import functools
import itertools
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
# Eager accepts these samples. PyTorch's own decompositions reject them, or give another dtype.
AVOIDED = {
    "addr": "^0d,",
    "index_add": r"\.bool.*alpha",
    "index_select": r"0d\.int",
    "nn.functional.scaled_dot_product_attention": r"attn_mask=\d.*is_causal=True",
}


def rules_for(op, share):
    kind = type(opinfo.database().get(op)).__name__
    is_common, is_rare = re.search(COMMON, op), re.search(sweeps.RARE, op)
    count = 20 if is_common else 2 if is_rare or kind == "UnaryUfuncInfo" else 6
    needs_its_indices = bool(re.search(f"{sweeps.NEEDS_ITS_INDICES}|{sweeps.WRAPS_AROUND}", op))
    return Rules(
        round(count * share),
        keeps_its_numbers=needs_its_indices or bool(re.search(sweeps.TAKES_ENUMS, op)),
        keeps_its_shapes=needs_its_indices or bool(re.search(UNCHECKED_SIZES, op)),
        keeps_its_values=bool(re.search(NEEDS_ITS_VALUES, op)),
        takes_special_values=kind in sweeps.ELEMENTWISE_AND_REDUCTIONS
        or bool(re.search(SPECIAL, op)),
        mixes_dtypes=not re.search(sweeps.TRACED_IN_OTHER_DTYPES, op),
        in_place=not re.search(f"{sweeps.NOT_FUNCTIONALIZED}|{sweeps.RESHAPES}", op),
        avoids=AVOIDED.get(op),
    )


def make(ops, family, seed, case_id, device, training=False):
    rules = {op: rules_for(op, SHARES[family]) for op in ops if not re.search(LEFT_OUT, op)}
    return mixtures.bundle(
        rules, FAMILIES[family], sweeps.observer_for, seed, case_id, device, training
    )


GROUPS = {group: ops for group, ops in sweeps.GROUPS.items() if group.startswith("from-")}
for group, ops in GROUPS.items():
    for family, seed in itertools.product(FAMILIES, range(3)):
        cases.defer(f"{group}/{family}/{seed}", functools.partial(make, ops, family, seed), "full")

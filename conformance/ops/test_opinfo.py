"""The samples that PyTorch tests its own operators with."""

import functools
import inspect
import re
import unittest

import torch

from refcompiler.testing import opinfo
from refcompiler.testing.cases import Case, Cases

from . import opinfo_index

cases = Cases("opinfo", one_frontend=True)


def uninitialised(sample):
    """For ops that return uninitialised memory: compare only the shape, dtype and device."""
    return lambda result, *tensors: torch.zeros(
        result.shape, dtype=result.dtype, device=result.device
    )


def ranking(parameters):
    """Indices of tied values are unspecified, so check what they select, and that none repeats.

    `parameters` is a dummy function with the op's signature, used to find `dim` in a sample.
    """

    def observer(sample):
        given = inspect.signature(parameters).bind(*sample.args, **sample.kwargs)
        given.apply_defaults()
        options = given.arguments
        if options.get("stable") or options["dim"] is None:
            return None

        def observe(result, x, *_):
            values, indices = (None, result) if torch.is_tensor(result) else result
            dim = options["dim"]
            places = indices if indices.dim() == x.dim() else indices.unsqueeze(dim)
            selected = x.gather(dim, places)
            if not options.get("sorted", True):
                values, selected = values.sort(dim).values, selected.sort(dim).values
            repeats = places.dim() and int((places.sort(dim).values.diff(dim=dim) == 0).sum())
            return values, selected, torch.zeros_like(indices), repeats

        return observe

    return observer


OBSERVERS = {
    **dict.fromkeys(["empty", "empty_like", "empty_permuted", "empty_strided"], uninitialised),
    **dict.fromkeys(["new_empty", "new_empty_strided", "resize_", "resize_as_"], uninitialised),
    **dict.fromkeys(
        ["sort", "argsort"], ranking(lambda x, dim=-1, descending=False, stable=False: None)
    ),
    **dict.fromkeys(["median", "nanmedian"], ranking(lambda x, dim=None, keepdim=False: None)),
    "mode": ranking(lambda x, dim=-1, keepdim=False: None),
    "kthvalue": ranking(lambda x, k, dim=-1, keepdim=False: None),
    "topk": ranking(lambda x, k, dim=-1, largest=True, sorted=True: None),
}


def make(op_name, dtype_name, name, case_id, device):
    sample = opinfo.samples(op_name, dtype_name).get(name)
    if sample is None:
        raise unittest.SkipTest(f"torch {torch.__version__} has no such sample")
    function, tensors = sample.runnable(device)
    observe = OBSERVERS[op_name](sample) if op_name in OBSERVERS else None
    # Export and Dynamo capture an op that resizes its input differently.
    one_frontend = False if op_name.startswith("resize") else None
    return Case(case_id, function, tensors, observe=observe, one_frontend=one_frontend)


def standard(op_name, by_dtype):
    """The standard tier's sample, picked by hash. Sweeps have the op's other dtypes."""

    def priority(pair):
        dtype_name, name = pair
        return opinfo.priority(name, f"{op_name}/{dtype_name}")

    groups = [["float32"], ["int32", "int64", "bool"]]
    candidates = [[(d, name) for d in group for name in by_dtype.get(d, ())] for group in groups]
    return [min(pairs, key=priority) for pairs in candidates if pairs][:1]


# Few models use these ops, so the standard tier has them only in some `sweeps`.
SELDOM_USED = r"^special|gamma|^[dhv](stack|split)|^index_reduce|quantile|unpool|sampler_3d"

for op_name, by_dtype in opinfo_index.read()[1].items():
    usual = [] if re.search(SELDOM_USED, op_name) else standard(op_name, by_dtype)
    for dtype_name, names in by_dtype.items():
        for name in names:
            cases.defer(
                f"{op_name.replace('nn.functional.', 'F.')}/{dtype_name}/{name}",
                functools.partial(make, op_name, dtype_name, name),
                "standard" if (dtype_name, name) in usual else "full",
            )

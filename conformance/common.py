"""Names that the case files share."""

import dataclasses

import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int32, torch.int64)
NAN, INF = float("nan"), float("inf")


def quick_if(condition):
    return "quick" if condition else "standard"


def to_full_tier(cases, names, ending=""):
    """Move cases out of the standard tier, to keep it short.

    Those chosen are slow, and were seldom or never the first to catch a mutant of a blind round.
    An id is the area, one of the `names` and the `ending`.
    """
    for case_id in (f"{cases.area}/{name}{ending}" for name in names.split()):
        cases.by_id[case_id] = dataclasses.replace(cases.by_id[case_id], tier="full")

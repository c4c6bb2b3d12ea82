"""Names that the case files share."""

import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int32, torch.int64)
NAN, INF = float("nan"), float("inf")


def quick_if(condition):
    return "quick" if condition else "standard"

"""Each Core ATen overload that inference needs, called directly."""

import torch

from refcompiler.testing.cases import Cases, Random

from . import aten_calls

cases = Cases("core-aten", one_frontend=True)

for name, op in aten_calls.core_overloads().items():
    if aten_calls.why_not_inference(name):
        continue
    if name.startswith("bitwise"):
        x = Random(*aten_calls.SHAPE, dtype=torch.int32)
    else:
        is_bounded = name.startswith(("acos.", "asin.", "atanh."))
        x = Random(*aten_calls.SHAPE, within=(-1, 1) if is_bounded else (1, 5))
    cases.add(name, aten_calls.call_of(op), x)

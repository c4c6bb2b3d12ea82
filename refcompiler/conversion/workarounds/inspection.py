"""Searches the text listing in a built TensorRT-RTX engine for fusions known to be wrong.

The workarounds avoid the known causes of a lost bias or cast. This catches other causes, with or
without a GPU. The listing is not a public format, so if it changes, nothing is found.
"""

import itertools
import re
from collections.abc import Collection
from typing import Any


def faulty_fusion(plan: Any, workarounds: Collection[str]) -> str | None:
    """What one of the engine's fusions gets wrong; None if none is known to."""
    if not any(name in workarounds for name in ("lost-bias", "lost-second-cast")):
        return None
    # The first listing is the main program. The others are fusions, compiled when the engine loads.
    for found in itertools.islice(re.finditer(rb"descriptors \{[^\0]*", plan), 1, None):
        listing = found.group().decode(errors="replace")
        if re.search(r"fully_connected=\{.* bias=true", listing):
            return "drops its bias"
        dtypes = dict(re.findall(r'name="([^"]*)".* type=(\w+)', listing))
        steps = re.findall(r'^ *(\w+)=\{ name=.* output=\{"([^"]*)"', listing, re.MULTILINE)
        casts = {dtypes.get(output) for kind, output in steps[-2:] if kind == "cast"}
        if len(casts) > 1:
            return "drops a cast"
    return None

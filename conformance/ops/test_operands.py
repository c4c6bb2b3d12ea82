"""Each op on other layouts, values, sizes and dtypes, and with each optional argument set."""

import functools
from pathlib import Path

import torch

from refcompiler.testing.cases import Cases
from refcompiler.testing.templates import bundles, parsing
from refcompiler.testing.templates.bundles import Axis
from refcompiler.testing.templates.programs import Setting

from ..common import to_full_tier

cases = Cases("operands", one_frontend=True)
TEMPLATES = parsing.read(Path(__file__).with_name("operands"))

SIGNS = ("normal", "negative", "positive")
INTEGERS = (torch.int8, torch.uint8, torch.int64, torch.bool)
# Vectors have 4 to 64 lanes. 67 leaves a tail after each width, and 1,031 after a tile of 1,024.
LONG, LONGER = 67, 1031
axis = functools.partial(Axis, shares_inputs=True)


def in_layouts(*names):
    return axis([Setting(layout=name) for name in names], ("normal", "ties"))


def at_sizes(*settings):
    return axis(settings, (*SIGNS, "ties"))


def in_dtypes(*dtypes, size=LONG):
    return axis([Setting(dtype, size) for dtype in dtypes], (*SIGNS, "wide"))


VALUES = axis(values=(*SIGNS, "ties", "wide", "tiny", "large-mean"), changes=True)
SPECIAL = axis([Setting(size=19)], ("nan", "infinite", "minus-infinity"))
SPECIAL_ARGUMENTS = axis(values=("nan", "infinite"), changes=True)
LAYOUTS = in_layouts("transposed", "channels_last", "expanded")
SIZES = at_sizes(Setting(size=1), Setting(size=64, layout="sliced"), Setting(size=LONGER))
MORE_SIZES = at_sizes(*(Setting(size=n) for n in (2, 8, 15, 16, 17, 32, 33, 128, 129, 257)))

for template in TEMPLATES:
    add = functools.partial(bundles.add, cases, template)
    usual = "full" if "costly" in template.flags else "standard"
    add("values", VALUES)
    add("layouts", LAYOUTS, "full")
    add("more-layouts", in_layouts("sliced", "stepped"), "full")
    if template.uses("n"):
        add("sizes", SIZES, usual)
        add("more-sizes", MORE_SIZES, "full")
    if "special" in template.flags:
        add("special", SPECIAL)
        if template.uses("vary"):
            add("special-arguments", SPECIAL_ARGUMENTS)
    if "integers" in template.flags:
        add("integers", in_dtypes(*INTEGERS))
        add("more-integers", in_dtypes(torch.int16, torch.int32), "full")
        add("few-integers", in_dtypes(*INTEGERS, size=5), "full")
    if "float32_only" not in template.flags:
        add("float16", in_dtypes(torch.float16), "full")
        add("bfloat16", in_dtypes(torch.bfloat16), "full")
        add("float64", in_dtypes(torch.float64), "full")

arguments = Cases("arguments", one_frontend=True)
ARGUMENTS = parsing.read(Path(__file__).with_name("arguments"))
for template in ARGUMENTS:
    bundles.add(arguments, template, "float32", axis(values=(*SIGNS, "ties"), changes=True))

specialised = Cases("specialised", one_frontend=True)
SPECIALISED = parsing.read(Path(__file__).with_name("specialised"))
for template in SPECIALISED:
    bundles.add(specialised, template, "float32", Axis(changes=True))

to_full_tier(specialised, "broadcast-grid max-pool-grid reduction-grid", "/float32")
to_full_tier(cases, "pooled-indices interpolate-scales", "/values")
to_full_tier(cases, "adaptive-pool max-pool", "/special-arguments")
to_full_tier(
    cases,
    """adaptive-pool attention avg-pool batch-norm bits losses max-pool pad
    ranked-indices rounded-division scans searches searches-for-nan""",
    "/sizes",
)

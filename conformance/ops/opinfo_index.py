"""Reads the list of the OpInfo samples that are cases, which tools/opinfo_index.py writes.

Drawing the samples takes seconds, so collection reads this list instead.
"""

from collections import defaultdict
from pathlib import Path

PATH = Path(__file__).with_suffix(".txt")
ABBREVIATIONS = {"floats": "float32,float16,bfloat16", "ints": "int32,int64"}


def read():
    """The torch version that the index was made with, and the sample names by op and dtype."""
    header, *lines = PATH.read_text(encoding="utf-8").splitlines()
    index = defaultdict(lambda: defaultdict(list))
    rows = [
        (op_name, names, dtype_names)
        for op_names, dtype_names, *names in map(str.split, lines)
        for op_name in op_names.split(",")
    ]
    for op_name, names, dtype_names in sorted(rows):
        spelt_out = ",".join(ABBREVIATIONS.get(name, name) for name in dtype_names.split(","))
        for dtype_name in spelt_out.split(","):
            index[op_name][dtype_name] += names
    return header.split()[-1], index

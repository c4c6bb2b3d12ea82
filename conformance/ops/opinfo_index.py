"""Reads the list of the OpInfo samples that are cases, which tools/opinfo_index.py writes.

Drawing the samples takes seconds, so collection reads this list instead.
"""

from collections import defaultdict
from pathlib import Path

PATH = Path(__file__).with_suffix(".txt")


def read():
    """The torch version that the index was made with, and the sample names by op and dtype."""
    header, *lines = PATH.read_text(encoding="utf-8").splitlines()
    index = defaultdict(lambda: defaultdict(list))
    for line in lines:
        op_name, dtype_names, *names = line.split()
        for dtype_name in dtype_names.split(","):
            index[op_name][dtype_name] += names
    return header.split()[-1], index

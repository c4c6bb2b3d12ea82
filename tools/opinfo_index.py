"""Chooses the OpInfo samples that are cases, and writes conformance/ops/opinfo_index.txt.

Run it after changing the rules below, or to take in a newer torch's samples:

    python -m tools.opinfo_index
"""

import fnmatch
import warnings
from collections import defaultdict

import torch

from conformance.ops.opinfo_index import ABBREVIATIONS, PATH
from refcompiler.testing import opinfo

MOST_PER_DTYPE = 9  # of one op, or the 1,440 samples of max_pool2d would outweigh a hundred ops

# Ops that are no part of an inference graph of real, dense tensors. A sample is also left out if
# it is random, complex, sparse or of data-dependent shape.
LEFT_OUT = {
    "backward ops": "*backward* *.grad *.grad_oriented *.subgradients_at_zero",
    "random ops": "bernoulli rand* nn.functional.fractional_max_pool*",
    "repeats of other entries": "polygamma.*_n_[1-4] special.polygamma.* mvlgamma.*_p_[35]",
    "Fourier transforms": "fft.* stft istft",
    "factorisations and solvers": """
        cholesky* geqrf logdet lu lu_* matrix_exp ormqr pinverse qr svd* pca_lowrank norm.nuc
        triangular_solve linalg.cholesky* linalg.cond linalg.det linalg.eig* linalg.householder*
        linalg.inv* linalg.ldl* linalg.lstsq linalg.lu* linalg.matrix_power linalg.matrix_rank*
        linalg.pinv* linalg.qr linalg.slogdet linalg.solve* linalg.svd* linalg.tensorinv
        linalg.tensorsolve
    """,
    "polynomials and Bessel functions": "special.*polynomial* special.*bessel* special.airy_ai",
    "prototypes and PyTorch's internals": """
        masked.* sparse.* jiterator* _segment_reduce* hash_tensor bmm.triton* addmm.decomposed
        nn.functional.linear_cross_entropy* _batch_norm_with_update
    """,
    "constants, which take no tensor": "signal.windows.* linspace* logspace* eye tri?_indices",
}


def is_left_out(op_name):
    patterns = " ".join(LEFT_OUT.values()).split()
    return any(fnmatch.fnmatchcase(op_name, pattern) for pattern in patterns)


def chosen(op_name, dtype_name):
    """Sample names. Choosing by hash keeps the choice when PyTorch adds or reorders samples."""
    samples, names = opinfo.samples(op_name, dtype_name), []
    for name in sorted(samples, key=opinfo.digest):
        if len(names) < MOST_PER_DTYPE and samples[name].is_comparable():
            names.append(name)
    return names


def write():
    ops_with = defaultdict(list)  # ops with the same dtypes and samples share a line
    for op_name in sorted(name for name in opinfo.database() if not is_left_out(name)):
        dtypes_of, names_of = defaultdict(list), defaultdict(list)
        for dtype_name in opinfo.DTYPES:
            for name in chosen(op_name, dtype_name):
                dtypes_of[name].append(dtype_name)
        for name in sorted(dtypes_of):
            names_of[",".join(dtypes_of[name])].append(name)
        for dtypes, names in names_of.items():
            for short, long in ABBREVIATIONS.items():
                dtypes = dtypes.replace(long, short)
            ops_with[(dtypes, *names)].append(op_name)
    lines = [f"# Ops, dtypes and sample names; written by opinfo_index.py with torch {release()}"]
    lines += [" ".join([",".join(op_names), *rest]) for rest, op_names in ops_with.items()]
    PATH.write_text("\n".join(lines) + "\n", encoding="utf-8")


def release():
    return torch.__version__.partition("+")[0]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    write()

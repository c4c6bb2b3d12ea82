"""Silent faults of IREE's PyTorch input path on the CPU. Arguments select faults by name."""

import sys
from copy import deepcopy
from math import nan

import torch
from iree import compiler, runtime
from iree.compiler.extras.fx_importer import FxImporter
from torch import tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
]


def run(function, args):
    graph = make_fx(lambda *xs: (function(*xs),), tracing_mode="fake")(*args)
    if differs(function(*args), graph(*args)[0]):
        raise RuntimeError("the traced graph is wrong before IREE sees it")
    importer = FxImporter()
    importer.import_stateless_graph(graph.graph)
    binary = compiler.compile_str(str(importer.module), input_type="torch", extra_args=FLAGS)
    module = runtime.load_vm_flatbuffer(binary, driver="local-sync")
    return torch.from_numpy(module.main(*(x.numpy() for x in args)).to_host().copy())


FAULTS = {
    "integer_floor_divide": (lambda x, y: x // y, tensor([2**24 + 1]), tensor([1])),
    "maximum_nan": (torch.maximum, tensor([nan]), tensor([1.0])),
    "nan_equals_itself": (lambda x: x == x, tensor([nan])),
    "negative_index_put": (
        lambda x, i, j, v: x.index_put((i, j), v),
        torch.zeros(2, 2),
        tensor([1]),
        tensor([-1]),
        tensor([7.0]),
    ),
    "addmm_beta_zero": (
        lambda c, a: torch.addmm(c, a, a, beta=0),
        tensor([[nan]]),
        tensor([[2.0]]),
    ),
    "bool_scatter_add": (lambda x, i: x.scatter_add(0, i, x), tensor([True]), tensor([0])),
    "uint8_sort": (lambda x: x.sort().indices, tensor([200, 1], dtype=torch.uint8)),
    "uint8_promotion": (
        lambda x, y: x * y,
        tensor([1], dtype=torch.int16),
        tensor([200], dtype=torch.uint8),
    ),
    "half_mean": (torch.mean, tensor([60000.0, 60000.0]).half()),
    "half_scalar": (lambda x: x * 1e5, tensor([0.125]).half()),
    "atan2_origin": (torch.atan2, tensor([0.0]), tensor([0.0])),
    "asinh_negative": (torch.asinh, tensor([-1e5])),
    "logcumsumexp": (lambda x: x.logcumsumexp(0), tensor([100.0, 100.0])),
    "scatter_integer_mean": (
        lambda x, i, y: x.scatter_reduce(0, i, y, "mean"),
        tensor([-1]),
        tensor([0]),
        tensor([-2]),
    ),
    "slice_scatter": (lambda x: x.slice_scatter(x[:2], 0, 1, 4, 2), torch.arange(4.0)),
    "pow_negative_base": (torch.pow, tensor([-2.0]), tensor([2.0])),
}


def plain(value):
    if isinstance(value, tuple | list):
        return [plain(each) for each in value]
    return (value.tolist(), str(value.dtype)) if isinstance(value, torch.Tensor) else value


def differs(want, got):
    """Allows 1% for rounding, and takes NaN as equal to NaN."""
    try:
        rtol = 0.01 if all(x.is_floating_point() for x in tree_leaves(want)) else 0
        torch.testing.assert_close(got, want, rtol=rtol, atol=0, equal_nan=True)
    except AssertionError:
        return True
    return False


def main():
    for name in sys.argv[1:] or FAULTS:
        function, *args = FAULTS[name]
        try:
            want = function(*deepcopy(args))
            got = run(function, tuple(args))
        except Exception as error:
            print(f"{name}: ERROR, not confirmed: {error!r:.300}")
            continue
        print(f"{name}: {'DIFFERS' if differs(want, got) else 'same'}")
        print(f"  eager:   {plain(want)}\n  backend: {plain(got)}", flush=True)


if __name__ == "__main__":
    main()

"""How to write a `torch.compile` backend, with IREE as the compiler. Needs the `iree` extra.

A backend is a function from an FX graph and example inputs to a callable. `small_backend` is a
whole one, for the CPU. `refcompiler_iree` takes the same three steps, and adds dynamic shapes,
views, every dtype and CUDA. To put yours through the suite:

    pytest conformance/ --backend examples.iree_backend:small_backend --tier quick
"""

import torch
from functorch.compile import make_boxed_func
from iree import compiler, runtime
from iree.compiler.extras.fx_importer import FxImporter
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd


def compile_aten(graph, example_inputs):
    # 2. torch-mlir's importer turns the ATen graph into MLIR.
    importer = FxImporter()
    importer.import_graph_module(graph)
    # 3. IREE compiles that, and its runtime loads the result.
    binary = compiler.compile_str(
        str(importer.module),
        target_backends=["llvm-cpu"],
        input_type="torch",
        extra_args=["--iree-llvmcpu-target-cpu=host"],
    )
    main = runtime.load_vm_flatbuffer(binary, driver="local-sync").main

    def run(*tensors):
        results = main(*(tensor.detach().numpy() for tensor in tensors))
        results = results if isinstance(results, tuple) else (results,)
        return [torch.tensor(result.to_host()) for result in results]

    return make_boxed_func(run)


# 1. AOTAutograd turns Dynamo's graph into core ATen ops, with no mutation.
small_backend = aot_autograd(fw_compiler=compile_aten, decompositions=core_aten_decompositions())


def toy(a, b):
    x = a / (torch.abs(a) + 1)
    if b.sum() < 0:  # Dynamo breaks the graph here, so each branch is compiled separately
        b = b * -1
    return x * b


@torch.compile(backend="refcompiler_iree")
def decorated(a, b):
    return toy(a, b), a + b


if __name__ == "__main__":
    a, b = torch.randn(10), torch.rand(10)
    small = torch.compile(toy, backend=small_backend, dynamic=False)
    torch.testing.assert_close(small(a, b), toy(a, b))

    called = torch.compile(toy, backend="refcompiler_iree")
    for size, sign in ((10, 1), (10, -1), (7, -1), (23, -1)):
        a, b = torch.randn(size), sign * torch.rand(size)
        torch.testing.assert_close(called(a, b), toy(a, b))
    torch.testing.assert_close(decorated(a, b), (toy(a, b), a + b))
    print("IREE agrees with eager.")

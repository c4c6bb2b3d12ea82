"""The private names of PyTorch that we use exist, and only `torch_compat` uses them."""

import ast
import itertools
import re
import traceback
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from refcompiler import torch_compat
from refcompiler.files import PACKAGE

aten = torch.ops.aten
SOURCE = Path(torch_compat.__file__).read_text(encoding="utf-8")
# These adapters drive parts of PyTorch that are slow to import, and that nothing else needs.
# OpInfo's database is such a part too.
EXEMPT = {"torch_compat.py", "testing/adapters/inductor.py", "testing/adapters/onnxruntime.py"}
OPINFO = "torch.testing._internal"
NOT_PYTORCHS = {"_exit", "_fields", "_loader", "_getframe", "_benchmarksession"}


@pytest.mark.parametrize("name", re.findall(r'getattr\(_C, "(\w+)", None\)', SOURCE))
def test_a_cuda_name_exists(name):
    """Any other name is looked up on import. A CPU build has these only in its type stubs."""
    if torch.version.cuda:
        assert callable(getattr(torch._C, name))
    else:
        assert f"def {name}(" in (Path(torch.__file__).parent / "_C/__init__.pyi").read_text()


def test_names_on_tensors_and_ops():
    x = torch.ones(2)
    assert torch_compat.version_of(x.add_(1)) == 1
    assert torch_compat.is_alias(x, x[1:]) and not torch_compat.is_alias(x, x + 1)
    assert torch_compat.schema(aten.add_.Tensor).is_mutable
    assert torch_compat.is_composite(aten.linear.default)
    assert torch_compat.has_kernel(aten.mm.default, "AutocastCPU")
    assert not torch_compat.has_kernel(aten.add.int)
    assert aten.silu.default in torch_compat.post_autograd_decompositions()
    assert torch.ops.prims.add.default in torch_compat.primitives_as_aten()

    @torch.library.custom_op("compat_test::copy", mutates_args=())
    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    assert torch_compat.unwrap_custom_op(copy) is torch.ops.compat_test.copy.default


def test_names_on_modules_and_graphs():
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh())
    unlifted = torch.export.export(model, (torch.ones(2),)).module()
    nesting = torch_compat.input_nesting(unlifted)
    assert torch_compat.codegen_of(unlifted.graph).pytree_info.in_spec == nesting
    assert torch_compat.pytree_children({"a": [1], "b": 2}) == [[1], 2]
    torch_compat.rename_child(model, "0", "first")
    assert [name for name, _ in model.named_children()] == ["first", "1"]


def test_names_on_symbolic_sizes():
    shape_env, guards = ShapeEnv(), []
    symbol = shape_env.create_symbol(5, torch_compat.LocalSource("n"))
    size = shape_env.create_symintnode(symbol, hint=5)
    with torch_compat.on_new_guard(shape_env, lambda *guard: guards.append(guard)):
        assert size > 3
    assert size == 5
    assert guards == [(symbol > 3, True)]
    assert (size.node.expr, torch_compat.original_expression(size)) == (5, symbol)


def test_pooling_adds_no_guard_on_parity():
    shape_env = ShapeEnv()
    symbol = shape_env.create_symbol(9, torch_compat.LocalSource("n"))
    with torch_compat.unguarded_pooling():
        size = shape_env.create_symintnode(symbol, hint=9)
        torch_compat.pooling_output_shape(size, 2, 0, 2, 1, False)
    assert not any("Mod" in str(guard.expr) for guard in shape_env.guards)


@pytest.mark.parametrize("stores", [False, True])
def test_names_in_dynamo(stores):
    class Model(torch.nn.BatchNorm1d):
        def forward(self, x):
            y = x + self.running_mean
            if stores:
                self.last = y
            return y

    seen = {}

    def backend(gm, example_inputs):
        inputs = gm.graph.find_nodes(op="placeholder")
        seen["static"] = sorted(map(torch_compat.is_static_input, inputs))
        seen["stores"] = torch_compat.frame_changes_existing_objects()

        def run(*args):
            frames = [frame for frame, _ in traceback.walk_stack(None)]
            seen["entries"] = sum(map(torch_compat.is_compile_entry, frames))
            return gm(*args)

        return run

    model = Model(2)
    compiled = torch.compile(model, backend=backend)
    compiled(torch.ones(2))
    assert torch_compat.original_module(compiled) is model
    assert seen == {"static": [False, True], "stores": stores, "entries": 1}


def test_aot_autograd():
    backend = torch_compat.aot_autograd(fw_compiler=lambda gm, _: gm.forward)
    assert torch.compile(torch.neg, backend=backend)(torch.ones(1)).item() == -1


def private_names(tree):
    """Each private import from torch, and each private attribute of anything but `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [prefix + alias.name for alias in node.names]
            yield from (
                x for x in names if x.startswith("torch.") and "._" in x and OPINFO not in x
            )
        elif isinstance(node, ast.Attribute) and re.match(r"_[^_]", node.attr):
            owner = ast.unparse(node.value)
            if (
                owner not in ("self", "aten", "ops.aten", "torch.ops.aten")
                and node.attr not in NOT_PYTORCHS
            ):
                yield f"{owner}.{node.attr}"


def test_no_other_module_uses_a_private_name():
    paths = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    found = {
        name: sorted(private_names(ast.parse(path.read_bytes()))) for name, path in paths.items()
    }
    assert all(found[name] for name in EXEMPT)
    assert {name: used for name, used in found.items() if used and name not in EXEMPT} == {}


def test_pooled_sizes_are_pytorchs():
    cases = itertools.product(
        range(1, 12), (1, 2, 3, 5), (0, 1, 2), (1, 2, 3), (1, 2), (False, True)
    )
    valid = [case for case in cases if 2 * case[2] <= case[1]]
    wanted = [torch_compat.pooling_output_shape(*case) for case in valid]
    with torch_compat.unguarded_pooling():
        assert [torch_compat.pooling_output_shape(*case) for case in valid] == wanted

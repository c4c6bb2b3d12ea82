"""What the converters claim is what TensorRT builds, and what they decline comes with a reason."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refcompiler
from conformance.ops import aten_calls
from refcompiler.conversion.value import Value
from refcompiler.lowering import folding
from refcompiler.support import registry
from tools import operator_table

from ..models import DEVICE, accelerated_ops, build, ranged

# The attention kernels have tests of their own, since most do not run on a CPU.
OURS = {
    op.__name__: op
    for op in registry.CONVERTERS
    if op.namespace == "aten" and not op.__name__.startswith("_scaled_dot_product")
}


def runs_in_eager(call, x):
    try:
        call(x)
    except (RuntimeError, TypeError, NotImplementedError):
        return False
    return True


@pytest.mark.parametrize("name", sorted(OURS))
def test_each_declared_dtype_builds(name, monkeypatch):
    op, call = OURS[name], aten_calls.call_of(OURS[name])
    declared = registry.CONVERTERS[op].dtypes
    if name == "where.self":  # its first tensor is the condition
        declared = registry.ANY
    inputs = [(torch.rand(aten_calls.SHAPE) * 4 + 1).to(d) for d in sorted(declared, key=str)]
    inputs = [x for x in inputs if runs_in_eager(call, x)]
    assert inputs
    monkeypatch.setattr(folding, "_is_foldable", lambda node: False)  # or `full` would never build
    compiled = build(lambda xs: [call(x) for x in xs], inputs, require_full_compilation=True)
    assert accelerated_ops(compiled).count(str(op)) >= len(inputs)


def test_the_operator_table_is_current():
    if not torch.__version__.startswith(f"{operator_table.TORCH}."):
        pytest.skip(f"the table describes torch {operator_table.TORCH}")
    assert operator_table.PATH.read_text(encoding="utf-8") == operator_table.render()


def test_170_core_overloads_have_a_case_that_must_pass():
    from conformance.ops.test_core_aten import cases

    known = (
        operator_table.PATH.parents[1] / "conformance/expectations/refcompiler.txt"
    ).read_text()
    assert "core-aten" not in known
    assert sum(not case.may_fall_back for case in cases.by_id.values()) >= 170


LONG = torch.linspace(1, -1, 10_000)
DECLINED = {
    "ranks at most 3840": (lambda x: x.sort().values, LONG),
    "no accumulating scatter": (lambda x: x.index_add(0, (x * 9).long().abs(), x), LONG),
    "layout is known only at run time": (lambda x: x.as_strided((2, 2), (1, 3)) * 2, LONG),
    "depends on tensor data": (lambda x: x[x > 0], LONG),
    "not supported for torch.int64": (lambda x: F.avg_pool1d(x[None], 2), LONG.long()),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_a_declined_op_is_explained_and_right(reason):
    model, x = DECLINED[reason]
    compiled = build(model, x)
    torch.testing.assert_close(compiled(x), model(x))
    assert reason in refcompiler.explain(compiled)


def test_a_recurrent_layer_over_a_dynamic_batch_is_accelerated():
    model, x = nn.GRU(3, 4, batch_first=True), torch.randn(5, 2, 3)
    compiled = build(model, ranged(1, 2, 6, 2, 3), device="cpu", require_full_compilation=True)
    torch.testing.assert_close(compiled(x), model(x), rtol=3e-3, atol=3e-3)


@pytest.mark.parametrize("draw", [torch.rand, torch.randn, lambda n: torch.empty(n).bernoulli_()])
@pytest.mark.parametrize("ir", ["default", "torch_compile"])
def test_a_draw_from_constants_is_not_frozen(draw, ir):
    class Noisy(nn.Module):
        def forward(self, x):
            return x + draw(64) * 2, x + F.dropout(torch.ones(64), training=True)

    x = torch.zeros(64)
    with pytest.warns(refcompiler.RefCompilerWarning, match="its dropout drops values"):
        compiled = refcompiler.compile(Noisy(), ir, [x], min_block_size=1)
        first = compiled(x)
    assert not any(map(torch.equal, first, compiled(x)))


def test_a_stray_scatter_index_stays_inside_the_tensor():
    x, index = torch.zeros(4), torch.tensor([1])
    compiled = build(lambda x, i: x.scatter(0, i, 7), x, index)
    assert compiled(x, index * 10**6).tolist() == [0, 0, 0, 7]


@pytest.mark.parametrize(
    ("fault", "step"),
    [
        ("its bias", lambda y: y.relu() * 3),
        ("a cast", lambda y: y.half().float()),
        ("a cast", lambda y: y.half().T.float()),
        ("a cast", lambda y: y.int().float()),
    ],
)
def test_an_engine_with_a_faulty_fusion_is_refused(fault, step, monkeypatch):
    weight, bias, x = torch.randn(64, 64), torch.randn(64), torch.randn(32, 64)

    def model(x):
        return step(F.linear(x, weight, bias))

    build(model, x)
    monkeypatch.setattr(Value, "fusion_barrier", lambda value: value)
    with pytest.raises(refcompiler.RefCompilerError, match=f"drops {fault}"):
        build(model, x)


@pytest.mark.parametrize("shape", [(), (4,)])
@pytest.mark.parametrize(
    ("given", "between", "name"),
    [
        (torch.int64, torch.float32, "float"),
        (torch.int32, torch.float16, "half"),
        (torch.bfloat16, torch.float16, "half"),
        (torch.float16, torch.bfloat16, "bf16"),
    ],
)
def test_the_engines_kernel_keeps_a_cast_that_rounds(given, between, name, shape):
    compiled = build(lambda x: x.to(between).to(given), torch.ones(shape, dtype=given))
    source = bytes(compiled._run_on_acc_0.built().plan)
    kernels = b"".join(re.findall(rb"__global__[^\0]*", source)).decode()
    assert f"__myln_cast<__myln_{name}, " in kernels


def test_a_floor_division_builds_ahead_of_a_reduction():
    """If the long division behind `//` uses `FLOOR_DIV` layers, this build takes minutes."""
    x = torch.tensor([[1.0, -2.25, 3.75, 1e9, 0.1]], device=DEVICE)
    compiled = build(lambda x: (x // 0.5).mean(-1, True), x, require_full_compilation=True)
    torch.testing.assert_close(compiled(x), (x // 0.5).mean(-1, True))

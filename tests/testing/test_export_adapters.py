"""`ExportBackend`, and the adapters of TVM and ExecuTorch."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export.graph_signature import OutputKind

from refcompiler.errors import OptionError
from refcompiler.testing import Compiled, Placement, Refused, Request, adapters
from refcompiler.testing.cases import Case, Dynamic, Guarded, Net, Random
from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.runner.execution import run_case

CPU, X = torch.device("cpu"), Random(3, 4)


class Exact(adapters.ExportBackend):
    """Checks what the docs promise of a program, and spoils its results with `then`."""

    name = "exact"
    reports_segments = True

    def __init__(self, then=lambda results: results):
        self.then, self.programs = then, []

    def compile_program(self, program):
        self.programs.append(program)
        assert {x.kind for x in program.graph_signature.output_specs} == {OutputKind.USER_OUTPUT}
        module = program.module()

        def run(*tensors):
            before = [x.clone() for x in tensors]
            results = module(*tensors)
            assert all(map(torch.equal, tensors, before))
            assert all(map(torch.is_tensor, results))
            return self.then(results)

        return run


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.a, self.b, self.fixed = (nn.Buffer(torch.randn(4)) for _ in range(4))

    def forward(self, x):
        self.total.add_(x[0])
        self.a, self.b = self.b + x[1], self.a
        return self.total * self.fixed + self.a - 2 * self.b


def nested(pair, how, *, scale, dtype):
    y = (pair["a"] + pair["b"][0] * scale).to(dtype)
    return {"y": [y, None], "how": how, "count": y.shape[0] * 2, "three": 3}


def writes(x, y):
    x.mul_(y)
    return x, x[1:].t(), x + 1


def branches_on_size(x):
    return x + 1 if x.shape[0] > 3 else x - 1


ROWS = Random(Dynamic(1, 3, 6), 4)
STATEFUL = Case("stateful", Net(Stateful), [X])
CASES = [
    Case("nested", nested, [{"a": ROWS, "b": [ROWS]}, "add"], {"scale": ROWS, "dtype": torch.half}),
    Case("item", lambda x: (x.sum().item(), x.nonzero().shape[0]), [Random(5, dtype=torch.int64)]),
    Case("writes", writes, [X, X]),
    STATEFUL,
    Case("one-to-two", torch.matmul, [Random(2, Dynamic(1, 1, 2)), Random(Dynamic(1, 1, 2), 3)]),
    Case("guard-holds", lambda x: x.view(-1, 4) * 2, [Random(Guarded(8, 12, 20))]),
    Case("strides", lambda x: x.reshape(-1) * 2, [X], more=[(Random(4, 3, then=torch.t),)]),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_an_exact_backend_passes(case):
    adapter = Exact()
    result = run_case(case, adapter, CPU)
    assert result.outcome == Outcome.PASSED, result.message
    assert len(adapter.programs) == 1


@pytest.mark.parametrize(
    ("then", "kind"),
    [
        (lambda results: [results[0] + 1, *results[1:]], "value"),
        (lambda results: [results[0].double(), *results[1:]], "dtype"),
        (lambda results: [results[0][None], *results[1:]], "shape"),
        (lambda results: results[1:], "shape"),
    ],
)
def test_state_comes_from_the_backend(then, kind):
    result = run_case(STATEFUL, Exact(then), CPU)
    assert (result.outcome, result.kind) == (Outcome.WRONG, kind)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (Case("data", lambda x: x + 1 if x.sum() > 0 else x, [X]), "cannot capture"),
        (Case("guard", branches_on_size, [Random(Guarded(2, 5, 8))]), "it assumed"),
        (Case("size", torch.neg, [X], more=[(Random(2, 4),)]), "it fixed a size at 3"),
        (Case("value", torch.mul, [X, 2], more=[(X, 3)]), "no tensors"),
    ],
    ids=["data", "guard", "size", "value"],
)
def test_a_limit_of_export_is_not_the_backends_fault(case, words):
    result = run_case(case, Exact(), CPU)
    assert (result.outcome, result.stage) == (Outcome.UNSUPPORTED, "export")
    assert words in result.message


def test_a_failure_of_the_backend_is():
    adapter = Exact()
    adapter.compile_program = lambda program: 1 / 0
    result = run_case(Case("sine", torch.sin, [X]), adapter, CPU)
    assert (result.outcome, result.stage) == (Outcome.ERROR, "compile")


def test_placement():
    request = Request("export", nn.SiLU(), (torch.ones(2),), {})
    adapter = Exact()
    assert adapter.compile(request).placement() == Placement(1, [["aten.silu.default"]], {})
    adapter.reports_segments = False
    assert adapter.compile(request).placement() == Placement(1)
    own = Placement(1, [], {"aten.silu.default": "no kernel"})
    adapter.compile_program = lambda program: Compiled(program.module(), lambda: own)
    assert adapter.compile(request).placement() == own


def test_the_docs_adapter():
    page = (Path(__file__).parents[2] / "docs/export-backends.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    adapter = names["Mine"]()
    compiled = adapter.compile(Request("export", nn.Linear(2, 2), (torch.ones(3, 2),), {}))
    assert "aten.addmm.default" in compiled.placement().segments[0]
    assert run_case(STATEFUL, adapter, CPU).outcome == Outcome.PASSED
    branches = Case("cond", lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), [X])
    with pytest.raises(Refused, match="control flow"):
        adapter.compile(Request("export", branches.build(CPU), (torch.ones(2),), {}))


@pytest.mark.parametrize("backend", ["tvm", pytest.param("executorch", marks=pytest.mark.slow)])
def test_a_real_backend(backend):
    pytest.importorskip(backend)
    adapter = adapters.load(backend)
    adapter.profiles = None  # or the case with state would be skipped
    sized = Case("sized", lambda x, w: (x @ w, x.shape[0] * 2), [ROWS, Random(4, 2)])
    for case in (sized, STATEFUL):
        result = run_case(case, adapter, CPU)
        assert (result.outcome, result.dispatched) == (Outcome.PASSED, []), result.message
    lacking = run_case(Case("cummax", lambda x: x.cummax(0)[0], [X]), adapter, CPU)
    assert lacking.outcome == Outcome.UNSUPPORTED and "cummax" in lacking.message


@pytest.mark.slow
def test_executorchs_option():
    pytest.importorskip("executorch")
    with pytest.raises(OptionError, match="takes xnnpack"):
        adapters.load("executorch", {"xnnpack": "no"})
    adapter = adapters.load("executorch", {"xnnpack": False})
    assert run_case(Case("sigmoid", torch.sigmoid, [X]), adapter, CPU).outcome == Outcome.PASSED

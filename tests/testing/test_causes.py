"""From failures to causes, and to the table of missing ops."""

import pytest

from refcompiler import cli
from refcompiler.testing.results import op_support, summary
from refcompiler.testing.results.causes import likely_causes

from .made_up_reports import case, run, saved

RIGHT = [case(f"ok/{op}{n}", ops=op) for op in ("add", "mul", "relu") for n in range(5)]


def found(*cases):
    return [(x.title, len(x.cases)) for x in likely_causes([*RIGHT, *cases])]


def test_a_causes_example_can_be_shrunk():
    [cause] = likely_causes([*RIGHT, case("steps", "value", ""), case("graph", "value", "add mul")])
    assert (len(cause.cases), cause.example["id"]) == (2, "graph")


def test_one_op_links_its_cases_bundles_and_models():
    cases = [
        case("models/m", "value", "add conv relu view"),
        case("bundle", "special value", "conv mul view"),
        case("single", "value", "conv view"),
        case("odd", "unsupported", "name __class__ \ud800 \0", message="no"),
    ]
    assert list(summary.by_cause(likely_causes([*RIGHT, *cases]), limit=1)) == [
        "Likely causes of 4 failures, worst first:",
        "    3  aten.conv",
        "       wrong (value or special value, critical) at first call, violates 1.1, 2.1",
        "       such as single; select with --op aten.conv",
        "    1  in 1 more cause, which the scoreboard lists",
    ]


def test_an_op_that_fails_in_some_dtypes():
    halves = [case(f"{x}{n}", "value", "mul", x) for x in ("float16", "bfloat16") for n in (1, 2)]
    assert found(*halves) == [("aten.mul in bfloat16, float16", 4)]


def test_an_op_that_mostly_passes_is_blamed_only_where_it_runs_alone():
    assert found(case("alpha", "value", "add"), case("chain", "value", "mul relu")) == [
        ("aten.add", 1),
        ("value faults that no one op explains", 1),
    ]


@pytest.mark.parametrize(
    ("outcome", "fields", "title"),
    [
        ("value", {"dtype": "int8"}, "many ops in int8"),
        ("special value", {}, "many ops (NaN and infinity behave as in eager)"),
        ("alias", {}, "alias faults that no one op explains"),
    ],
)
def test_a_fault_of_every_op_is_one_cause(outcome, fields, title):
    assert found(*(case(f"{n}", outcome, f"op{n}", **fields) for n in range(9))) == [(title, 9)]


def test_exceptions_are_grouped_by_message():
    def error(id, message, ops="add"):
        return case(id, "error", ops + " mul relu", message=f"{message}\n\nTraceback of {id}")

    assert found(
        error("a", "[export] Bad: node add_12 of shape [2, 3] in /tmp/a1/x.mlir"),
        error("b", "Bad: node add_7 of shape [5] in /tmp/b2/x.mlir"),
        error("c", "no kernel for aten::erf in float32", "erf"),
        error("d", "no kernel for aten::erf in float16", "erf"),
        error("e", "no kernel for aten::tan in float32", "tan"),
    ) == [
        ("Bad: node add_N of shape [N] in PATH", 2),
        ("no kernel for aten::erf in float32", 2),
        ("no kernel for aten::tan in float32", 1),
    ]


def test_the_worst_cause_comes_first_however_rare():
    outcomes = ["unsupported"] * 4 + ["error"] * 3 + ["alias"] * 2 + ["shape"]
    causes = likely_causes([case(f"{n}", x) for n, x in enumerate(outcomes)])
    assert [len(cause.cases) for cause in causes] == [1, 3, 2, 4]


SUPPORT = [
    *RIGHT,
    *(case(f"erf/{n}", "unsupported", "erf", message="no erf") for n in range(4)),
    case("conv/float32", "unsupported", "conv", message="no aten.conv"),
    case("conv/float16", ops="conv", dtype="float16"),
    case("sort", ops="sort add", dispatched=["aten.sort"]),
    case("sort/nan", "special value", "sort", "float16"),
    case("sort/half", ops="sort", dtype="float16", dispatched=["aten.sort"]),
    case("silu", ops="silu", dispatched=["aten.sigmoid", "aten.mul"]),
    case("alpha", "value", "add"),
    case("int", "skipped", "mul", "int32", unclaimed=True),
    case("models/a/float32", "unsupported", "conv relu pad", message="no aten.conv"),
    case("model/mine", "unsupported", "conv sort add", message="no aten.conv"),
    case("models/fine/float32", ops="add relu"),
]


def test_missing_ops_are_ranked_by_the_models_that_they_block():
    rows = op_support.table(SUPPORT, likely_causes(SUPPORT))
    assert [(row.op[5:], row.models, row.states) for row in rows] == [
        ("conv", ["model/mine", "models/a"], {"float32": "unsupported", "float16": "ok"}),
        ("sort", ["model/mine"], {"float32": "fallback", "float16": "partly"}),
        ("erf", [], {"float32": "unsupported"}),
        ("add", [], {"float32": "partly"}),
        ("silu", [], {"float32": "fallback"}),
        ("mul", [], {"float32": "ok", "int32": "unclaimed"}),
        ("pad", [], {"float32": "?"}),
        ("relu", [], {"float32": "ok"}),
    ]


def test_the_ops_command(tmp_path, capsys):
    *parts, old = saved(tmp_path, run(*SUPPORT[:-2]), run(*SUPPORT[-2:]), run(case("a", ops="")))
    assert cli.main(["ops", *parts]) == 0
    text = capsys.readouterr().out
    assert "5 of 8, which block 2 models" in text and "aten.relu" not in text
    assert cli.main(["ops", *parts, "--all", "--format", "markdown"]) == 0
    text = capsys.readouterr().out
    assert "| `aten.conv` | 2 | 3 | unsupported | ok | . | `mine`, `a` |" in text
    assert "aten.relu" in text
    assert cli.main(["ops", old]) == 2 and "records its ops" in capsys.readouterr().err

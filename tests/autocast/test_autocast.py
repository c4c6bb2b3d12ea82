"""Autocast's rules, options and casts."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refcompiler
from conformance.autocast import test_precision_protected
from refcompiler import RefCompilerError, RefCompilerWarning, autocast
from refcompiler.autocast import depth
from refcompiler.options.settings import Settings
from refcompiler.testing import adapters
from refcompiler.testing.runner import execution

from ..autocasting import LOUD, X, both_frontends, mixed
from ..models import Function, accelerated_ops, build

aten = torch.ops.aten
PROTECTED = [
    case
    for case in test_precision_protected.cases.by_id.values()
    if case.id.startswith("precision/protected/")
]


@pytest.mark.parametrize("case", PROTECTED, ids=lambda case: case.id)
def test_a_protected_case_fails_without_its_protection(case):
    """On values alone: the outputs are cast to the promised dtypes."""

    class Unprotected(adapters.load("refcompiler").__class__):
        doors = ("torch_compile" if case.breaks_graph else "export",)

        def compile(self, request):
            kept = {
                key: request.options[key]
                for key in ("enable_autocast", "autocast_low_precision_type")
            }
            options = {**kept, "autocast_max_output_threshold": float("inf")}
            run = super().compile(dataclasses.replace(request, options=options)).run
            return adapters.Compiled(lambda *args: run(*args).to(case.output_dtypes[0]))

    result = execution.run_case(case, Unprotected(), torch.device("cpu"))
    assert result.outcome.value == "wrong"
    assert "too far from float64" in result.message or "NaN or infinity" in result.message


def test_weights_are_cast_at_compile_time_and_each_input_once():
    model = nn.Sequential(
        nn.Linear(16, 16), nn.ReLU(), Function(lambda x: x.float() + x), nn.Linear(16, 4)
    )
    assert accelerated_ops(mixed(model, X)).count("aten._to_copy.default") == 1
    assert model[0].weight.dtype == torch.float32
    shared = mixed(lambda x: x.sin() * x.cos() + x, X)
    assert accelerated_ops(shared).count("aten._to_copy.default") == 1


def test_the_runtime_still_checks_the_callers_dtype():
    with pytest.raises(
        RefCompilerError, match=r"has dtype torch\.float16, but was compiled for torch\.float32"
    ):
        mixed(torch.sin, X)(X.half())


def test_a_mutated_buffer_keeps_its_precision_and_ignores_calibration():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(16))

        def forward(self, x):
            return self.total.add_(x[0]).double()

    for ir in ("dynamo", "torch_compile"):
        step = torch.full((4, 16), 2.0**-20)
        compiled = mixed(
            Total(), step, ir=ir, autocast_calibration_dataloader=[LOUD], autocast_tolerance=0.1
        )
        assert [compiled(step)[0].item() for _ in range(2)] == [1 + 2**-20, 1 + 2**-19]


@both_frontends
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"autocast_excluded_nodes": ["sin", "^conv9$"]}, r"'\^conv9\$' matches no module path"),
        ({"autocast_excluded_ops": [aten.sin, "aten.cos.default"]}, "has no aten.cos.default"),
    ],
)
def test_an_exclusion_that_matches_nothing_warns(ir, options, message):
    with pytest.warns(RefCompilerWarning, match=message) as caught:
        mixed(torch.sin, X, ir=ir, **options)(X)
    assert len([w for w in caught if "simulator" not in str(w.message)]) == 1


@pytest.mark.parametrize(
    ("name", "value", "hint"),
    [
        ("autocast_excluded_nodes", ["conv("], "regular expressions: missing \\)"),
        ("autocast_excluded_ops", ["aten.nope"], "is not an operator"),
        ("autocast_low_precision_type", torch.float32, "float16 or torch.bfloat16"),
        ("autocast_max_output_threshold", float("nan"), "a positive number"),
        ("autocast_tolerance", 0, "a positive number"),
        ("autocast_rules", ["relu"], "callables"),
        ("enabled_precisions", {"half"}, "torch dtypes"),
        ("autocast_calibration_dataloader", X, "must yield batches"),
    ],
)
def test_a_bad_value_names_its_option(name, value, hint):
    with pytest.raises(RefCompilerError, match=f"{name}.*{hint}"):
        Settings.from_options({"enable_autocast": True, name: value})


def test_options_that_have_no_effect_warn():
    with pytest.warns(RefCompilerWarning, match="enable_autocast is off.*autocast_excluded_nodes"):
        assert Settings.from_options({"autocast_excluded_nodes": ["a"]}) == Settings()
    with pytest.warns(RefCompilerWarning, match="torch.int8"):
        assert Settings.from_options(
            {"enabled_precisions": {torch.int8, torch.half}}
        ).enable_autocast
    assert not Settings.from_options({"enabled_precisions": {torch.float32}}).enable_autocast


def test_enabled_precisions_computes_low_and_returns_the_models_dtype():
    result = build(lambda x: x + 1, X, enabled_precisions={torch.half})(X)
    assert torch.equal(result, (X.half() + 1).float())


def test_the_documented_examples_of_the_rules():
    seen = []
    model = nn.Sequential(nn.Linear(16, 4096), nn.ReLU(inplace=True), nn.Linear(4096, 10))
    mixed(model, X, autocast_rules=[seen.append])
    wide, relu, deep = seen
    assert (relu.name, relu.op, relu.written_op, relu.modules) == (
        "relu_",
        aten.relu.default,
        aten.relu_.default,
        ("1",),
    )
    assert [bool(autocast.NameRule("relu")(node)) for node in seen] == [False, True, False]
    assert [bool(autocast.OpRule("torch.ops.aten.linear")(node)) for node in seen] == [
        True,
        False,
        True,
    ]
    assert [autocast.DepthRule(1024)(node) for node in (wide, deep)] == [
        None,
        "depth 4096 exceeds 1024",
    ]
    for x, dtype in ((22.0, torch.float16), (23.0, torch.float32)):
        assert mixed(lambda x: x.pow(2), torch.tensor([x]))(torch.ones(1)).dtype == dtype


def test_a_rule_that_fails_is_named():
    def broken(node):
        return node.missing

    with pytest.raises(RefCompilerError, match="rule broken failed on sin: AttributeError"):
        mixed(torch.sin, X, autocast_rules=broken)


@pytest.mark.parametrize(
    ("model", "shape", "expected"),
    [
        (nn.Linear(16, 5), (4, 16), (16, 4 * 5 * 16)),
        (nn.ConvTranspose1d(6, 4, 3, groups=2), (1, 6, 5), (9, 9 * 4 * 7)),
        (Function(lambda x: torch.einsum("...ij,...kj", x, x)), (2, 3, 7), (7, 7 * 18)),
        (
            Function(lambda x: F.scaled_dot_product_attention(x, x, x)),
            (2, 5, 8),
            (8, 2 * 5 * 5 * 16),
        ),
        (nn.RMSNorm(16), (4, 16), (16, 0)),
        (nn.InstanceNorm1d(3), (2, 3, 9), (9, 0)),
        (nn.BatchNorm1d(3).eval(), (2, 3, 9), (1, 0)),
        (nn.AvgPool3d(2), (1, 1, 4, 4, 4), (8, 0)),
        (nn.MaxPool2d(2), (1, 1, 4, 4), (1, 0)),
    ],
)
def test_depth_and_multiply_adds(model, shape, expected):
    node = torch.export.export(model, (torch.ones(shape),)).graph.output_node().args[0][0]
    assert depth.measure(node, {}) == expected


def test_explain_gives_each_nodes_precision_and_rule():
    model = nn.Sequential(nn.Linear(16, 48), nn.ReLU(), nn.Linear(48, 48))
    report = refcompiler.explain(
        mixed(model, X, autocast_excluded_nodes="relu", autocast_max_depth_of_reduction=20)
    )
    lines = [" ".join(line.split(" (")[0].split()) for line in report.splitlines()[-4:]]
    assert lines == [
        "Autocast: 1 of 3 nodes and 25.0% of multiply-adds in float16; calibrated on 1 batch",
        "linear float16 no rule applies",
        "relu float32 name matches 'relu'",
        "linear_1 float32 depth 48 exceeds 20",
    ]

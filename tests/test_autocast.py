import dataclasses
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import refcompiler
from conformance import test_precision_protected
from refcompiler import Input, RefCompilerError, RefCompilerWarning, autocast, pipeline
from refcompiler.autocast import batches, depth
from refcompiler.backend import graphs_run_by
from refcompiler.settings import Settings
from refcompiler.testing import adapters, runner

from .models import Function, accelerated_ops, build, ranged

aten = torch.ops.aten
X = torch.linspace(-2, 2, 64).view(4, 16)
QUIET, LOUD = torch.ones(4, 16), torch.full((4, 16), 30.0)
both_doors = pytest.mark.parametrize("ir", ["dynamo", "torch_compile"])


def mixed(model, *inputs, **options):
    return build(model, *inputs, enable_autocast=True, device="cpu", **options)


def square(x):
    return x * x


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

    result = runner.run_case(case, Unprotected(), torch.device("cpu"))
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


@both_doors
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


def test_only_real_examples_are_calibrated_on():
    loud = Input((4, 16), tensor_domain=(30, 40))
    for source, inputs, dtype in [
        (Function(square), [LOUD], torch.float32),
        (Function(square), [loud], torch.float16),
        (torch.export.export(Function(square), (LOUD,)), None, torch.float32),
        (refcompiler.trace(Function(square), [loud], device="cpu"), None, torch.float16),
    ]:
        compiled = refcompiler.compile(source, inputs=inputs, enable_autocast=True, device="cpu")
        assert compiled(QUIET).dtype == dtype
        assert ("not calibrated" in refcompiler.explain(compiled)) == (dtype == torch.float16)


@both_doors
def test_a_real_data_loader_with_labels_doubles_and_a_short_last_batch(ir):
    rows = torch.cat([QUIET, QUIET[:2], LOUD[:1]]).double()
    loader = DataLoader(TensorDataset(rows, torch.arange(7)), batch_size=3)
    compiled = mixed(square, QUIET, ir=ir, autocast_calibration_dataloader=loader)
    assert compiled(QUIET).dtype == torch.float32
    assert "range 900 exceeds 512" in refcompiler.explain(compiled)


@both_doors
def test_dict_batches_are_matched_by_name(ir):
    class Two(nn.Module):
        def forward(self, first, second):
            return second * second, first * first

    loader = [{"second": LOUD, "first": QUIET, "text": ["a"] * 4}]
    inputs = QUIET, QUIET.clone()
    outputs = mixed(Two(), *inputs, ir=ir, autocast_calibration_dataloader=loader)(*inputs)
    assert [y.dtype for y in outputs] == [torch.float32, torch.float16]


def test_a_dynamic_batch_is_cut_to_its_range():
    loader = [torch.cat([QUIET, QUIET, LOUD[:1]]), QUIET[:1]]
    compiled = mixed(square, ranged(2, 3, 4, 16), autocast_calibration_dataloader=loader)
    assert compiled(QUIET).dtype == torch.float32


def test_torch_compile_takes_lists_of_tensors_as_options():
    model = Function(square)
    for loader, dtype in (([LOUD], torch.float32), ([QUIET], torch.float16)):
        options = {"enable_autocast": True, "autocast_calibration_dataloader": loader}
        assert torch.compile(model, backend="refcompiler", options=options)(QUIET).dtype == dtype


def test_a_graph_that_no_batch_reaches_is_calibrated_on_its_call():
    def model(x):
        if x.sum() < 0:
            return x * x
        return x + 1

    compiled = mixed(model, ir="torch_compile", autocast_calibration_dataloader=[QUIET])
    with pytest.warns(RefCompilerWarning, match="no calibration batch reaches"):
        assert compiled(-10 * LOUD).unique().tolist() == [90000]


@both_doors
@pytest.mark.parametrize(
    ("loader", "message"),
    [
        ([], "autocast_calibration_dataloader is empty"),
        ([QUIET, QUIET[0]], r"batch 2: input '\w+' has shape \(16,\)"),
        ([QUIET.long()], "batch 1: .* is torch.int64, but the model takes torch.float32"),
        ([{"a": QUIET, "b": QUIET}], r"batch 1: no tensor for input .* keys are \['a', 'b'\]"),
        (["text"], "it holds 0 tensors"),
    ],
)
def test_a_bad_loader_is_a_clear_error(ir, loader, message):
    with pytest.raises(RefCompilerError, match=message):
        mixed(square, QUIET, ir=ir, autocast_calibration_dataloader=loader)(QUIET)


def test_calibration_streams_and_keeps_no_tensor(monkeypatch, capsys):
    made, most, convert = [], [], batches._convert

    def spy(tensor, slot):
        made.extend([weakref.ref(tensor), weakref.ref(converted := convert(tensor, slot))])
        most.append(sum(ref() is not None for ref in made))
        return converted

    monkeypatch.setattr(batches, "_convert", spy)
    monkeypatch.setattr(batches, "_QUIET_SECONDS", 0)
    loader = (torch.full((4, 16), 1.0 + step) for step in range(50))
    compiled = mixed(square, QUIET, autocast_calibration_dataloader=loader, debug=True)
    gc.collect()
    assert max(most) <= 4
    assert [ref for ref in made if ref() is not None] == []
    logged = capsys.readouterr().err
    assert "refcompiler: calibrating" in logged
    assert "tensor(" not in logged + repr(compiled.settings)
    assert "calibrated on 50 batches" in refcompiler.explain(compiled)


def test_the_recorder_handles_tuples_scalars_and_later_writes():
    def model(x, scale=2):
        parts = (x * scale).split(1)
        x.add_(1)
        return parts[0] * x.shape[0]

    values = autocast.record(torch.fx.symbolic_trace(model), torch.tensor([1.0, 2]))
    assert values["x"].tolist() == [1, 2]
    assert [part.item() for part in values["split"]] == [2, 4]
    assert (values["scale"], values["getitem_1"], values["mul_1"].item()) == (2, 2, 4)
    unlifted = torch.export.export(nn.Linear(16, 2), (X,)).module()
    assert torch.equal(autocast.record(unlifted, X)["linear"], unlifted(X))


class Deep(nn.Module):
    """Sixty nodes, of which two cancel."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(20))

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = x + layer(x).tanh()
            if index == 11:
                x = (x / 64 + 400) - 400  # the sensitive line
                x = x * 64
        return x


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@both_doors
def test_a_budget_is_met_with_few_nodes_and_few_builds(ir, monkeypatch):
    builds, finish = [], pipeline.finish
    monkeypatch.setattr(pipeline, "finish", lambda draft: builds.append(1) or finish(draft))
    model, data = Deep(), [torch.randn(4, 16) for _ in range(3)]
    assert relative_error(mixed(model, X, ir=ir)(data[0]), model(data[0])) > 0.1
    compiled = build(
        model, X, ir=ir, autocast_tolerance=1e-2, autocast_calibration_dataloader=iter(data)
    )
    assert max(relative_error(compiled(x), model(x)) for x in data) <= 1e-2
    rows = graphs_run_by(compiled)[0].precisions.rows
    assert [row.op for row in rows if row.dtype == torch.float32] == [
        "aten.add.Tensor",
        "aten.sub.Tensor",
    ]
    assert len(builds) <= 1 + 4
    assert "budget 0.01 met" in refcompiler.explain(compiled)


def test_a_budget_that_cannot_be_met_says_what_was_reached():
    model = nn.Linear(16, 16)
    with pytest.warns(
        RefCompilerWarning, match=r"1e-06 cannot be met: the best is error 0\.000\d+ on simulator"
    ):
        compiled = build(model, X, autocast_tolerance=1e-6)
    assert compiled(X).dtype == torch.float32
    assert "NOT met" in refcompiler.explain(compiled)
    assert (
        relative_error(build(model, X, autocast_tolerance=1e-6, disable_tf32=True)(X), model(X))
        < 1e-6
    )


def test_a_budget_finds_an_overflow_with_the_range_rule_off():
    compiled = build(
        lambda x: (x * x).sqrt().sin(),
        10 * LOUD,
        autocast_tolerance=1e-2,
        autocast_max_output_threshold=float("inf"),
    )
    assert relative_error(compiled(10 * LOUD), (10 * LOUD).sin()) < 1e-2


def test_a_budget_needs_data():
    with pytest.raises(RefCompilerError, match="autocast_tolerance needs data"):
        build(square, Input((4,)), autocast_tolerance=1e-2)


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


def test_compare_layers_names_the_first_loss_and_its_line():
    model, options = Deep(), {"min_block_size": 1, "device": "cpu"}
    comparison = refcompiler.compare_layers(model, [X], enable_autocast=True, **options)
    first = comparison.first_loss
    path, line = first.source.rsplit(":", 1)
    with open(path, encoding="utf-8") as file:
        assert "the sensitive line" in file.readlines()[int(line) - 1]
    assert (first.op, first.dtype) == ("aten.sub.Tensor", torch.float16)
    assert f"first lost at {first.name} ({first.source})" in str(comparison)
    assert refcompiler.compare_layers(model, [X], **options).first_loss is None
    assert (
        refcompiler.compare_layers(model, [X], autocast_tolerance=1e-2, **options).first_loss
        is None
    )

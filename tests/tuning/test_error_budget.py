"""`autocast_tolerance`, and `compare_layers`."""

from unittest import mock

import pytest
import torch
from torch import nn

import refcompiler
from refcompiler import Input, RefCompilerError, RefCompilerWarning
from refcompiler.runtime import assembly
from refcompiler.torch_compile.backend import graphs_run_by

from ..autocasting import LOUD, X, both_frontends, mixed, square
from ..models import build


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


@both_frontends
def test_a_budget_is_met_with_few_nodes_and_few_builds(ir, monkeypatch):
    builds = mock.Mock(wraps=assembly.try_segments)
    monkeypatch.setattr(assembly, "try_segments", builds)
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
    assert 2 <= builds.call_count <= 1 + 4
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

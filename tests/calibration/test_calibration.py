"""The data that autocast calibrates on."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import refcompiler
from refcompiler import Input, RefCompilerError, RefCompilerWarning, autocast
from refcompiler.calibration import batches

from ..autocasting import LOUD, QUIET, X, both_frontends, mixed, square
from ..models import Function, ranged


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


@both_frontends
def test_a_real_data_loader_with_labels_doubles_and_a_short_last_batch(ir):
    rows = torch.cat([QUIET, QUIET[:2], LOUD[:1]]).double()
    loader = DataLoader(TensorDataset(rows, torch.arange(7)), batch_size=3)
    compiled = mixed(square, QUIET, ir=ir, autocast_calibration_dataloader=loader)
    assert compiled(QUIET).dtype == torch.float32
    assert "range 900 exceeds 512" in refcompiler.explain(compiled)


@both_frontends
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


@both_frontends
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

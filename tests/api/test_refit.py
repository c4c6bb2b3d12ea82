"""`refit`."""

import pytest
import torch
from torch import nn

import refcompiler
from refcompiler import RefCompilerError

from .. import saved_model
from ..models import DEVICE, assert_close_at_tf32, build, conv_net, ranged

X = torch.linspace(-2, 2, 384, device=DEVICE).view(2, 3, 8, 8)


@pytest.mark.parametrize("exported", [False, True])
def test_folded_weights_are_replaced_in_place(exported):
    compiled, new, heard = build(conv_net().to(DEVICE), X), conv_net().to(DEVICE), []
    compiled.register_forward_hook(lambda *_: heard.append(1))
    for _ in range(3):  # so that a CUDA graph holds the old engine
        before = compiled(X)
    given = torch.export.export(new, (X,)) if exported else new
    assert refcompiler.refit(compiled, given) is compiled
    for _ in range(3):
        assert_close_at_tf32(compiled(X), new(X))
    assert not torch.allclose(before, new(X), atol=0.1)
    assert len(heard) == 6


def test_a_loaded_module_is_refitted_and_saved_again(tmp_path):
    refcompiler.save(
        saved_model.compile_model(DEVICE, torch_executed_ops=["aten.relu"]), tmp_path / "a"
    )
    loaded, new = refcompiler.load(tmp_path / "a"), saved_model.Model().to(DEVICE)
    segments = loaded.summary.segments
    for tensor in new.state_dict().values():
        tensor.mul_(-0.5).add_(0.25)
    refcompiler.save(refcompiler.refit(loaded, new), tmp_path / "b")
    assert loaded.summary.segments == segments
    saved_model.assert_runs_like(refcompiler.load(tmp_path / "b"), new, DEVICE)


def test_what_calibration_kept_in_float32_stays_there():
    def make():
        return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(DEVICE)

    compiled, new = build(make(), X * 1e5, enable_autocast=True), make()
    before = [(row.name, row.dtype) for row in compiled.precisions.rows]
    assert {dtype for _, dtype in before} == {torch.float16, torch.float32}
    refcompiler.refit(compiled, new)
    assert [(row.name, row.dtype) for row in compiled.precisions.rows] == before
    assert_close_at_tf32(compiled(X * 1e5).float(), new(X * 1e5))


def test_ranges_are_kept():
    compiled, new = build(nn.Linear(8, 2).to(DEVICE), ranged(1, 2, 4, 8)), nn.Linear(8, 2)
    refcompiler.refit(compiled, new)
    for x in (X[0, 0, :1], X[0, 0, :4]):
        assert_close_at_tf32(compiled(x).cpu(), new(x.cpu()))
    with pytest.raises(RefCompilerError, match="outside the compiled range 1 to 4"):
        compiled(X[0, 0])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: nn.Linear(8, 3), r"lacks float32\[2, 8\].* and adds float32\[3, 8\]"),
        (lambda: nn.Linear(7, 2), "could not capture"),
        (lambda: nn.Linear(8, 2).state_dict(), "expected an nn.Module"),
    ],
)
def test_another_architecture_is_refused_and_nothing_changes(other, message):
    model = nn.Linear(8, 2).to(DEVICE)
    compiled = build(model, X)
    with pytest.raises(RefCompilerError, match=message):
        refcompiler.refit(compiled, other())
    assert_close_at_tf32(compiled(X), model(X))

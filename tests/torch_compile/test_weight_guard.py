"""However a weight is written to, `torch.compile` must serve its new values."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refcompiler
from refcompiler.torch_compile import weight_guard
from refcompiler.torch_compile.weight_guard import WeightGuard

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def marked(monkeypatch):
    """Use the GPU's way of watching on the CPU too. Lists the weights that get summed."""
    summed, checksum = [], weight_guard._checksum
    monkeypatch.setattr(weight_guard, "MARKED_DEVICES", {"cpu", "cuda"})
    monkeypatch.setattr(weight_guard, "_checksum", lambda x: summed.append(x) or checksum(x))
    return summed


def fused_step(model):
    model[0].weight.grad = torch.ones_like(model[0].weight)
    torch.optim.Adam(model.parameters(), lr=1, fused=True).step()


def training_after_gc_freeze(model):
    gc.freeze()
    try:
        model.train()(torch.randn(8, 4, device=DEVICE) * 3 + 9)
    finally:
        gc.unfreeze()
    model.eval()


def statistics_by_a_function(model):
    batch = torch.randn(8, 4, device=DEVICE) + 9
    F.batch_norm(batch, model[1].running_mean, model[1].running_var, training=True)


def swapped_data(model):
    model[0].bias.data, model[1].weight.data = model[1].weight.data, model[0].bias.data


WRITERS = {
    "in place": lambda model: model[0].weight.mul_(2),
    "one element of .data": lambda model: model[0].weight.data[1, 2].add_(5),
    "new .data": lambda model: setattr(model[0].weight, "data", model[0].weight + 1),
    "swapped .data": swapped_data,
    "swap_tensors": lambda model: torch.utils.swap_tensors(model[0].bias, model[1].weight),
    "the storage": lambda model: model[0].weight.untyped_storage().fill_(0),
    "foreach": lambda model: torch._foreach_mul_([x.data for x in model.parameters()], 2),
    "a fused optimizer": fused_step,
    "training": training_after_gc_freeze,
    "F.batch_norm": statistics_by_a_function,
}


def agrees(compiled, model, x):
    torch.testing.assert_close(compiled(x), model(x), rtol=1e-2, atol=1e-2)


def model_and_input():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval().to(DEVICE)
    compiled = refcompiler.compile(model, "torch_compile", require_full_compilation=True)
    return compiled, model, torch.arange(8.0, device=DEVICE).view(2, 4)


@pytest.mark.parametrize("writer", WRITERS)
def test_each_writer_is_seen(writer, marked):
    compiled, model, x = model_and_input()
    before = [compiled(x) for _ in range(4)][-1]  # by now a GPU starts the call early
    WRITERS[writer](model)
    agrees(compiled, model, x)
    assert not torch.allclose(compiled(x), before, atol=0.1)


def test_weights_made_under_inference_mode_are_watched_too(marked):
    with torch.inference_mode():
        compiled, model, x = model_and_input()
        compiled(x)
        model[0].bias.add_(1)
        agrees(compiled, model, x)


def test_a_steady_call_sums_no_weight(marked):
    compiled, _, x = model_and_input()
    compiled(x), compiled(x)
    marked.clear()
    compiled(x)
    assert not marked


def test_a_pointer_that_is_only_read_costs_one_checksum_and_no_rebuild(marked):
    weights = [torch.ones(3, device=DEVICE), torch.ones(3, device=DEVICE)]
    guard = WeightGuard(weights)
    marked.clear()
    weights[1].data_ptr()
    assert not guard.changed(weights)
    assert not guard.changed(weights)
    assert list(map(id, marked)) == [id(weights[1])]


def test_an_op_on_lists_unmarks_what_it_writes_and_no_more(marked):
    written, read = torch.ones(3, device=DEVICE), torch.ones(3, device=DEVICE)
    guard = WeightGuard([written, read])
    marked.clear()
    torch._foreach_add_([written.data], [read], alpha=2)
    assert (guard.changed([written, read]), written.tolist()) == ({0}, [3, 3, 3])
    assert list(map(id, marked)) == [id(written)]


def test_one_guard_does_not_hide_a_write_from_another(marked):
    weights = [torch.ones(3, device=DEVICE)]
    first = WeightGuard(weights)
    weights[0].data.add_(1)
    WeightGuard(weights)
    assert first.changed(weights) == {0}


def test_another_part_of_the_same_storage_is_a_change(marked):
    rows = torch.arange(6.0, device=DEVICE).view(2, 3)
    weight = nn.Parameter(rows[0])
    guard = WeightGuard([weight])
    weight.data = rows[1]
    assert guard.changed([weight]) == {0}


def test_a_write_through_an_older_numpy_view_is_seen():
    weight = torch.ones(3)
    view = weight.numpy()
    guard = WeightGuard([weight])
    assert not guard.changed([weight])
    view[1] = 2
    assert guard.changed([weight]) == {0}

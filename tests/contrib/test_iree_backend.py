"""`torch.compile(backend="refcompiler_iree")`, on the CPU and, if there is one, the GPU."""

import pkgutil

import pytest
import torch
from torch import nn

from refcompiler.errors import OptionError, UnsupportedError
from refcompiler.testing.outcomes import causes

from ..models import needs_gpu

iree = pytest.importorskip("refcompiler.contrib.iree", exc_type=ImportError)
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


@pytest.fixture
def programs(monkeypatch):
    """The device of each module that IREE has loaded."""
    loaded, load = [], iree._Program.__init__

    def noting(self, binary, device, outputs):
        loaded.append(device.type)
        load(self, binary, device, outputs)

    monkeypatch.setattr(iree._Program, "__init__", noting)
    return loaded


def test_the_entry_point_of_an_older_editable_install_resolves():
    assert pkgutil.resolve_name("refcompiler.foreign.iree:backend") is iree.backend


def toy(a, b):
    x = a / (torch.abs(a) + 1)
    if b.sum() < 0:
        b = b * -1
    return x * b


@on_each_device
def test_both_branches_and_new_shapes(device, programs):
    compiled = torch.compile(toy, backend="refcompiler_iree")

    def check(size):
        for sign in (1, -1):
            a, b = torch.randn(size, device=device), sign * torch.rand(size, device=device)
            torch.testing.assert_close(compiled(a, b), toy(a, b))

    check(10)
    assert programs == [device] * 3
    for size in (7, 300, 2):
        check(size)
    assert programs == [device] * 6


@on_each_device
def test_as_a_decorator_with_a_tuple_of_every_kind(device, programs):
    def function(x, n):
        y = x.T * 2
        return y, y[1], x, -x.bfloat16(), x > 0, n.add_(2**40), x.shape[0], None

    decorated = torch.compile(backend="refcompiler_iree")(function)
    x, n = torch.randn(3, 4, device=device), torch.arange(3, device=device)
    given = n.clone()
    got, expected = decorated(x, given), function(x, n)
    torch.testing.assert_close(got, expected, check_stride=True)
    assert got[1].untyped_storage().data_ptr() == got[0].data_ptr() and got[2] is x
    assert torch.equal(given, n) and programs == [device]


@on_each_device
def test_a_model_with_gradients_enabled(device):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 2))
    model, x = model.to(device).eval(), torch.randn(1, 2, 4, 4, device=device)
    with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
        torch.testing.assert_close(torch.compile(model, backend="refcompiler_iree")(x), model(x))


@pytest.mark.parametrize(
    ("function", "options", "kind", "message"),
    [
        (torch.lgamma, None, UnsupportedError, "lgamma"),
        (lambda x: x.to(torch.complex64) * 2, None, UnsupportedError, "complex64"),
        (lambda x: x.as_strided([2], [1]) + 1, None, UnsupportedError, "as_strided"),
        (torch.sin, {"flag": 1}, OptionError, "only the option 'flags'"),
        (torch.sin, {"flags": 3}, OptionError, "bad value 3"),
        (torch.sin, {"flags": "--no-such-flag"}, iree.IreeError, "no-such-flag"),
    ],
)
def test_a_failure_names_its_cause(function, options, kind, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as caught:
        torch.compile(function, backend="refcompiler_iree", options=options)(torch.ones(8)[::2])
    assert any(isinstance(x, kind) and message in str(x) for x in causes(caught.value))

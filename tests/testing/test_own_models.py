"""What becomes of a user's model, its weights and its inputs."""

import sys

import pytest
import torch
from torch import nn
from torch.export import Dim

from refcompiler import cli
from refcompiler.errors import OptionError
from refcompiler.testing import Dynamic, Random
from refcompiler.testing.runner import own_models

CPU = torch.device("cpu")
X = torch.linspace(0.1, 0.9, 12).view(3, 4)


@pytest.fixture
def cases_of(tmp_path, monkeypatch):
    """The cases of a factory that returns `made`."""
    monkeypatch.setattr(sys, "path", [*sys.path])

    def cases_of(made):
        monkeypatch.setattr(sys.modules[__name__], "make", lambda: made, raising=False)
        cases = own_models.cases_of.__wrapped__(f"{__name__}:make", str(tmp_path))
        return [cases.get(name, CPU) for name in cases.by_id]

    return cases_of


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(7, 4).half(), nn.BatchNorm1d(4).double()

    def forward(self, ids, x, *, mask):
        return self.norm(self.table(ids).double().sum(1) * x) * mask


def test_weights_dtypes_and_first_inputs_are_the_users(cases_of):
    model, ids, mask = Mixed(), torch.tensor([[3, 6, 4]] * 3), (X > 0.5).float()
    [case] = cases_of((model, (ids, X), {"mask": mask}))
    built = case.build(CPU)
    torch.testing.assert_close(built.state_dict(), Mixed.state_dict(model), rtol=0, atol=0)
    assert model.training and not built.training and model.norm.weight.eq(1).all()
    first, *later = case.calls(CPU)
    torch.testing.assert_close(first, ((ids, X), {"mask": mask}), rtol=0, atol=0)
    for (other_ids, x), kwargs in later:
        assert not other_ids.equal(ids) and other_ids.sort()[0].equal(ids.sort()[0])
        assert ((x < X) & (x > 0)).all() and kwargs["mask"].equal(mask)


def test_integers_stay_in_order_if_the_model_needs_that(cases_of):
    offsets = torch.tensor([0, 2, 3])
    [case] = cases_of((nn.EmbeddingBag(9, 2), (torch.arange(5), offsets)))
    assert all(args[1].equal(offsets) for args, _ in case.calls(CPU))


def test_a_factory_may_give_a_range(cases_of):
    [case] = cases_of((torch.sin, [Random(Dynamic(1, 2, 6))]))
    assert {len(args[0]) for args, _ in case.calls(CPU)} == {1, 2, 6}


class Pairs(nn.Module):
    def forward(self, x):
        return x.view(-1, 2).sum(1) if x.dim() == 1 else x.sin()


@pytest.mark.parametrize(
    ("x", "size", "sizes"),
    [
        (X, Dim("n", max=9), {1, 3, 9}),
        (X, Dim("n", min=3, max=10**6), {3, 1024}),
        (X, Dim("n"), {1, 3, 6}),
        (X.view(12, 1), 2 * Dim("n", min=3, max=7) + 2, {8, 12, 16}),
        (X.flatten(), Dim.AUTO, {4, 12, 24}),
    ],
)
def test_an_exported_program_runs_over_its_ranges(cases_of, x, size, sizes):
    fixed, ranged = cases_of(torch.export.export(Pairs(), (x,), dynamic_shapes=[{0: size}]))
    assert not fixed.is_dynamic and ranged.calls(CPU)[0][0][0].equal(x)
    assert {len(args[0]) for args, _ in ranged.calls(CPU)} == sizes


def without_examples():
    program = torch.export.export(Pairs(), (X,))
    program.example_inputs = None
    return program


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.ReLU(), r"returned ReLU; expected \(model, args\)"),
        (lambda: (nn.ReLU(), X), "returned ReLU, Tensor; expected"),
        (lambda: (nn.Linear(5, 5), (X,)), "fails in eager on its example inputs: RuntimeError"),
        (lambda: (torch.rand_like, (X,)), "draws random numbers"),
        (lambda: (lambda x: (x, object()), (X,)), "gives a value of type object"),
        (lambda: (lambda x: None, (X,)), "gives no tensor"),
        (without_examples, "without example inputs"),
    ],
)
def test_a_model_that_cannot_be_judged_is_refused(cases_of, make, message):
    with pytest.raises(OptionError, match=message):
        cases_of(make())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("check", "usage: refcompiler check MODEL"),
        ("check model.pth", "model.pth is not a model"),
        ("check absent.pt2", "there is no file absent.pt2"),
        ("check absent.py:make", "there is no file absent.py"),
        ("bench cut.pt2", "cut.pt2 is not a whole .pt2"),
        ("bench absent:make", "No module named 'absent'"),
        ("check math:nope", "has no attribute 'nope'"),
        ("check math:pi", "math:pi is a float, not a function"),
        ("check math:sin", "calling math:sin() failed: TypeError"),
        ("check math:sin --update-expectations", "needs --expectations PATH"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "cut.pt2").write_bytes(b"PK")
    assert cli.main(words.split()) == pytest.ExitCode.USAGE_ERROR
    assert message in capsys.readouterr().err

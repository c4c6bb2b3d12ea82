"""What a forward does to its model, and what shares memory. conformance/ has the plain results."""

import copy
import pickle
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

import refcompiler
from refcompiler import RefCompilerError, RefCompilerWarning

from ..models import Function, build

X = torch.linspace(-2, 2, 12).view(3, 4)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.total, self.plain = step, nn.Buffer(torch.zeros(3, 4)), torch.ones(3, 4)
        self.count, self.history, self.cache = 0, [], None

    def forward(self, x):
        return self.step(self, x)


def accumulate(module, x):
    return module.total.add_(x) * 1


def counts(module, x):
    module.count += 1
    return x * module.count


def appends(module, x):
    module.history.append(x * 2)
    return sum(module.history)


def starts_from_none(module, x):
    module.cache = x if module.cache is None else module.cache + x
    return module.cache * 2


@pytest.mark.parametrize(
    ("step", "name"), [(counts, "count"), (appends, r"history\[0\]"), (starts_from_none, "cache")]
)
@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_python_state_that_is_lost_is_named_and_the_model_is_unchanged(step, name):
    model = nn.Sequential(Stateful(step))
    with pytest.warns(RefCompilerWarning, match=f"forward changes self.0.{name},"):
        build(model, X)
    assert (model[0].count, model[0].history, model[0].cache) == (0, [], None)


class Slotted:
    __slots__ = ("count",)


class Shared(nn.Module):
    count = 0

    def forward(self, x):
        Shared.count += 1
        return x * Shared.count


def counter_in_a_closure():
    seen = []

    def tick():
        seen.append(1)
        return len(seen)

    return Function(lambda x: x * tick())


def counter_in(holder):
    holder.count = 0
    return Function(lambda x: counts(holder, x))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (counter_in_a_closure, r"seen\[0\]"),
        (lambda: counter_in(Slotted()), "holder.count"),
        (lambda: counter_in(types.SimpleNamespace()), "holder.count"),
        (Shared, "Shared.count"),
        (lambda: Function(lambda x: x * random.random()), "Python's random state"),
        (lambda: Function(lambda x: x * np.random.rand()), "NumPy's random state"),
    ],
)
def test_lost_state_outside_the_module_is_named(make, name):
    with pytest.warns(RefCompilerWarning, match=f"forward changes {name},"):
        build(make(), X)


def test_a_plain_tensor_attribute_is_state_and_tracing_leaves_it_alone():
    model = Stateful(lambda module, x: module.plain.add_(x) * 1)
    compiled = build(model, X)
    torch.testing.assert_close([compiled(X), compiled(X)], [1 + X, 1 + 2 * X])
    assert model.plain.eq(1).all()


def test_an_input_that_is_the_modules_own_state_is_refused():
    compiled = build(Stateful(accumulate), X)
    with pytest.raises(RefCompilerError, match="shares memory with the module's own state"):
        compiled(compiled.convention.state[0][:])


def test_a_change_to_an_arguments_container_is_named():
    with pytest.warns(RefCompilerWarning, match=r"forward changes args\[0\]\['b'\]"):
        build(Function(lambda held: held.setdefault("b", held["a"] * 2) + 1), {"a": X})


def test_state_that_grows_is_refused():
    def grows(module, x):
        module.total = torch.cat([module.total, x])
        return module.total.sum(0)

    with pytest.raises(RefCompilerError, match=r"shape of self.total from \[3, 4\] to \[6, 4\]"):
        build(Stateful(grows), X)


def test_a_result_that_is_only_stored_is_no_state():
    def stores(module, x):
        module.plain = x * 2
        return x + 1

    assert build(Stateful(stores), X).convention.state == []


DECIDED_BY_STRIDES = [
    lambda x: x + x.contiguous().relu_(),
    lambda x: (y := x * 2).flatten().relu_().view(3, 4) + y,
    lambda x: ((y := x * 2).reshape(-1), y.relu_())[0] + 1,
]
UNAFFECTED = [
    lambda x: (x * 2).contiguous().relu_() + x,
    lambda x: (x * 2).relu_().flatten() + 1,
    lambda x: (y := torch.mm(x, x.t())).flatten().relu_().view(3, 3) + y,
]


def transposed():
    return X.t().contiguous().t()


@pytest.mark.parametrize("function", DECIDED_BY_STRIDES)
def test_strides_that_decide_what_a_write_changes_are_checked(function, tmp_path):
    assert not torch.equal(function(X.clone()), function(transposed()))
    for make, other in [(X.clone, transposed), (transposed, X.clone)]:
        refcompiler.save(compiled := build(Function(function), make()), tmp_path / "saved")
        for module in compiled, refcompiler.load(tmp_path / "saved", device="cpu"):
            torch.testing.assert_close(module(make()), function(make()))
            with pytest.raises(RefCompilerError, match="has strides"):
                module(other())


@pytest.mark.parametrize("function", UNAFFECTED)
def test_other_strides_stay_free(function):
    compiled = build(Function(function), X.clone())
    torch.testing.assert_close(compiled(transposed()), function(transposed()), rtol=3e-3, atol=3e-3)


@pytest.mark.parametrize("ir", ["default", "torch_compile"])
def test_threads_lose_no_update(ir):
    x = torch.ones(3, 4, device=DEVICE)
    compiled = refcompiler.compile(Stateful(accumulate).to(DEVICE), ir, [x], min_block_size=1)
    compiled(x * 0)

    @torch.no_grad()
    def work():
        with torch.cuda.stream(torch.cuda.Stream() if x.is_cuda else None):
            for _ in range(200):
                compiled(x)

    threads = [threading.Thread(target=work) for _ in range(4)]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    assert compiled(x * 0).unique().tolist() == [800]


@pytest.mark.parametrize("ir", ["default", "torch_compile"])
def test_a_deep_copy_has_its_own_state(ir):
    compiled = refcompiler.compile(Stateful(accumulate), ir, [X], min_block_size=1)
    compiled(X)
    twin = copy.deepcopy(compiled)
    torch.testing.assert_close([twin(X), twin(X), compiled(X)], [2 * X, 3 * X, 2 * X])


def test_a_deep_copy_has_its_own_hooks_and_a_shallow_one_shares_state():
    compiled = build(Stateful(accumulate), X)
    hook = compiled.register_forward_hook(lambda module, args, y: -y)
    deep, shallow = copy.deepcopy(compiled), copy.copy(compiled)
    hook.remove()
    torch.testing.assert_close([deep(X), shallow(X), compiled(X)], [-X, X, 2 * X])


def test_pickling_points_to_save():
    with pytest.raises(RefCompilerError, match=r"refcompiler\.save"):
        pickle.dumps(build(nn.ReLU(), X))


def links(module, x):
    y = module.total.add_(x) + module.plain
    module.plain = module.total[:]
    return y


def rebinds_the_base(module, x):
    module.total = module.total + x
    return module.row + module.total


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (links, "self.plain, which then shares memory"),
        (rebinds_the_base, "self.total, whose old tensor has another name"),
        (lambda module, x: x * next(module.steps), "self.steps"),
        (lambda module, x: x * module.random.random(), "self.random"),
    ],
)
def test_changes_to_shared_memory_iterators_and_generators_are_named(step, name):
    model = Stateful(step).eval()
    model.row, model.steps, model.random = nn.Buffer(model.total[0]), iter([2, 3]), random.Random(0)
    with pytest.warns(RefCompilerWarning, match=name):
        build(model, X)


def test_two_states_that_start_as_one_tensor_are_refused():
    def step(module, x):
        module.hidden, module.cell = module.hidden + x, module.cell - x
        return module.hidden * module.cell

    model = Stateful(step).eval()
    model.hidden = model.cell = torch.zeros(3, 4)
    with pytest.raises(RefCompilerError, match="starts as the same tensor"):
        build(model, X)


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_a_trace_that_fails_leaves_the_model_as_it_was(failure):
    class Failing(nn.BatchNorm1d):
        def forward(self, x):
            self.seen.append(x)
            self.running_mean = self.running_mean + x.sum(0)
            raise failure

    model = Failing(2).eval()
    model.seen, before = [], model.state_dict(keep_vars=True)
    with pytest.raises((RefCompilerError, KeyboardInterrupt)):
        refcompiler.trace(model, [torch.ones(3, 2)])
    assert all(x is before[name] for name, x in model.state_dict(keep_vars=True).items())
    assert model.seen == []


def test_a_long_graph_is_traced_again_with_the_real_weights(monkeypatch):
    monkeypatch.setattr("refcompiler.options.limits.MAX_NODES", 200)
    model, x = nn.Sequential(nn.Linear(2, 2), *[nn.Tanh()] * 30), torch.ones(1, 2)
    assert torch.equal(refcompiler.trace(model, [x]).module()(x), model(x))

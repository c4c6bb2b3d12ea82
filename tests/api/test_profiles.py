"""Several optimisation profiles, the one that a call gets, and `warm_up`."""

import pytest
import torch
from torch import nn

import refcompiler
from refcompiler import Input
from refcompiler.errors import OptionError
from refcompiler.runtime import warm_up

from ..models import DEVICE, Function, assert_close_at_tf32, build, needs_gpu, ranged


def profiles(*bounds, rest=(8,)):
    keys = ("min_shape", "opt_shape", "max_shape")
    return Input(profiles=[{k: (n, *rest) for k, n in zip(keys, x, strict=True)} for x in bounds])


def batches(module):
    """The first size's min, opt and max in each profile of the module's one engine."""
    [segment] = (x for name, x in module.named_children() if name.startswith("_run"))
    return [tuple(shape[0] for shape in each[0]) for each in segment.bindings.profiles]


def linear():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(DEVICE)


def test_a_range_has_a_profile_of_its_own_for_the_opt_shape():
    assert batches(build(linear(), ranged(1, 4, 16, 8))) == [(4, 4, 4), (1, 4, 16)]


def test_profiles_last_through_save_and_refit_and_leave_no_gap(tmp_path):
    module = build(model := linear(), profiles((1, 1, 1), (8, 16, 32)))
    refcompiler.save(module, tmp_path / "module")
    loaded = refcompiler.refit(refcompiler.load(tmp_path / "module"), model)
    for each in (module, loaded):
        assert batches(each) == [(1, 1, 1), (16, 16, 16), (8, 16, 32), (1, 1, 32)]
        for size in [1, 4, 16, 32, 9, 2, 3, 5, 6, 7, 16, 1] * 2:
            x = torch.randn(size, 8, device=DEVICE)
            assert_close_at_tf32(each(x), model(x))


def test_each_variant_gets_the_profiles_whose_opt_shape_it_takes():
    model = Function(lambda x: x.sin() if x.shape[0] <= 8 else x.cos())
    first, second = build(model, profiles((2, 4, 12), (6, 20, 32))).variants()
    assert batches(first) == [(4, 4, 4), (2, 4, 8)]
    assert batches(second)[:2] == [(20, 20, 20), (9, 20, 32)]


def test_a_plain_engine_has_just_the_profiles_that_were_named(monkeypatch):
    built = []
    monkeypatch.setattr(refcompiler.conversion.builder, "build", lambda x: built.append(x) or b"")
    refcompiler.convert_method_to_trt_engine(linear(), inputs=[profiles((1, 2, 4), (8, 16, 32))])
    assert [each[0][1] for each in built[0].bindings.profiles] == [(2, 8), (16, 8)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"profiles": []}, "profiles must be a list of dicts"),
        ({"profiles": [{"min": (1,), "opt": (1,), "max": (1,)}]}, "each with the keys"),
        ({"profiles": profiles((1, 2, 3)).profiles, "shape": (2, 8)}, "not both"),
        ({"profiles": [{"min_shape": (3,), "opt_shape": (2,), "max_shape": (4,)}]}, "min <= opt"),
        (
            {"profiles": profiles((1, 2, 3)).profiles + profiles((1, 2, 3), rest=()).profiles},
            "rank",
        ),
    ],
)
def test_bad_profiles_are_refused(arguments, message):
    with pytest.raises(OptionError, match=message):
        Input(**arguments)


def test_inputs_need_the_same_number_of_profiles():
    with pytest.raises(OptionError, match=r"same number of profiles, not \[1, 2\]"):
        build(torch.add, profiles((2, 2, 4), (4, 8, 8)), profiles((2, 2, 8)))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.ones((), device=DEVICE))

    def forward(self, x):
        return (x.add_(1).sin() * self.calls.add_(1)).softmax(0).cumsum(1)


def test_warming_up_runs_each_named_shape_and_changes_nothing(monkeypatch):
    module, sizes = build(Counting(), profiles((1, 2, 4), (8, 16, 32))), []
    run = module.runner.compute
    monkeypatch.setattr(
        module.runner, "compute", lambda x, key: sizes.append(len(x[0])) or run(x, key)
    )
    warm_up(module)
    warm_up(module, x := torch.zeros(3, 8, device=DEVICE))
    warm_up(module, Input((5, 8)))
    assert sizes == [2, 2, 16, 16, 3, 3, 5, 5]
    assert (module.calls, x.sum()) == (1, 0)
    with pytest.raises(OptionError, match="call the model twice instead"):
        warm_up(refcompiler.compile(Counting(), "torch_compile"))


@needs_gpu
def test_warming_up_captures_each_shape_in_its_own_profile():
    module = build(Counting(), profiles((1, 2, 4), (8, 16, 32)))
    warm_up(module)
    warm_up(module, Input((6, 8)))
    assert len(module.runner.cuda_graphs.captures) == 3
    [segment] = module.children()
    used = {shapes[0][0]: x.profile for shapes, x in segment.engine._captured.items()}
    assert used == {2: 0, 16: 1, 6: 4}

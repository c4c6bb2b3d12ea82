"""Random programs, with random options, keep the partitioners' promises and agree with eager."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from refcompiler.testing import adapters
from refcompiler.testing.cases import Case, Dynamic, Random
from refcompiler.testing.outcomes import Outcome, Result
from refcompiler.testing.runner import execution

from ..models import build

# Each keeps the shape (n, 4). Operands are small integers, so that float32 is exact throughout.
STEPS = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x.long() - y,
    "mul": lambda x, y: x * y % 7,
    "maximum": lambda x, y: torch.maximum(x, y.flip(1)),
    "where": lambda x, y: torch.where(x > y, x, -y),
    "floor_divide": lambda x, y: x // (y.abs() + 1),
    "sum": lambda x, y: x.sum(0).fmod(5) + y,
    "cumsum": lambda x, y: x.cumsum(0) % 9,
    "sort": lambda x, y: y.gather(1, x.argsort(dim=1, stable=True)),
    "argmax": lambda x, y: x.scatter(1, y.argmax(1, keepdim=True), 3),
    "cat": lambda x, y: torch.cat([x[:, 1:], y[:, :1]], 1),
    "view": lambda x, y: x[:, :],
    "size": lambda x, y: x - y.shape[0],
    "cast": lambda x, y: (x.long() * 40).to(torch.int8).float(),
    "neg_": lambda x, y: x.neg_(),
    "copy_": lambda x, y: (x[:, 2].copy_(y[:, 0].clone()), x)[1],
}
EXCLUDABLE = ["add", "maximum", "cumsum", "flip", "gather"]

steps = st.lists(
    st.tuples(st.sampled_from(sorted(STEPS)), st.integers(1, 4), st.integers(1, 4)),
    min_size=3,
    max_size=10,
)
options = st.fixed_dictionaries(
    {
        "use_fast_partitioner": st.booleans(),
        "min_block_size": st.integers(1, 4),
        "torch_executed_ops": st.sets(st.sampled_from([f"aten.{op}" for op in EXCLUDABLE])),
    }
)
seeded = settings(
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def program(steps):
    plan = [(STEPS[name], first, second) for name, first, second in steps]

    def run(x, y):
        values = [x, y]
        for step, first, second in plan:
            values.append(step(values[-first % len(values)], values[-second % len(values)]))
        return values[-3:]

    return run


@pytest.mark.slow
@seeded
@given(steps=steps, options=options, rows=st.sampled_from([3, Dynamic(2, 3, 6)]))
def test_both_frontends_agree_with_eager(steps, options, rows):
    inputs = Random(rows, 4, dtype=torch.int32), Random(rows, 4, within=(-9, 9), then=torch.round)
    case = Case("random", program(steps), inputs, options=options, may_fall_back=True)
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    assert execution.run_case(case, adapters.load("refcompiler"), device) == Result(Outcome.PASSED)


@seeded
@given(steps=steps, options=options)
def test_segments_respect_the_options(steps, options):
    x = torch.arange(12).view(3, 4)
    summary = build(program(steps), x.int(), x.float(), dryrun=True, **options).summary
    inside = {op.rpartition(".")[0] for ops in summary.segments.values() for op in ops}
    assert not inside & options["torch_executed_ops"]
    assert all(sum(ops.values()) >= options["min_block_size"] for ops in summary.segments.values())
    for op, _, reason in summary.fallbacks:
        assert "torch_executed_ops" in reason or "min_block_size" in reason, op

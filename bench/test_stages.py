"""How the time of refcompiler's compile stages grows with the size of the graph."""

from functools import partial

import pytest
from torch import nn

from refcompiler.testing.benchmark import latency, stages
from refcompiler.testing.benchmark.plugin import is_timing, replayed
from refcompiler.testing.benchmark.variants import tested as variant_under_test
from refcompiler.testing.cases import Case, Net, Random
from refcompiler.testing.runner.target import target_of


class Block(nn.Module):
    NODES = 10  # six ops and four weights

    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, x):
        y = self.linear(self.norm(x))
        return x + (y * y.sigmoid()).tanh()


def chain(nodes):
    return nn.Sequential(*(Block() for _ in range(nodes // Block.NODES)))


def pytest_generate_tests(metafunc):
    metafunc.parametrize("nodes", [300, 3000] if is_timing(metafunc.config) else [300])


@replayed
def test_stages(submit, request, pytestconfig, nodes):
    target = target_of(pytestconfig)
    if not hasattr(target.adapter, "stages"):
        pytest.skip(f"{target.adapter.name} does not show its stages")
    case = Case(f"{nodes} nodes", Net(partial(chain, nodes)), [Random(4, 16)])
    rounds = 3 if is_timing(pytestconfig) else 1
    measure = partial(stages.measure, target.adapter.stages, case, target.device, rounds)
    request.node.stash[latency.MEASURE] = measure
    figures = measure()
    figures["environment"] = target.environment
    submit(case.id, variant_under_test(target), figures.pop("samples"), figures)

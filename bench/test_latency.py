"""Latency of compiled models against eager. Each model's results are checked before timing."""

from refcompiler.testing.benchmark import latency
from refcompiler.testing.benchmark.plugin import parametrize, replayed

from . import workloads


def pytest_generate_tests(metafunc):
    parametrize(metafunc, workloads.__name__, workloads.ON_DEVICE)


@replayed
@latency.may_not_submit
def test_latency(submit, scheduler, workload, point, contestant):
    # Saved runs record the variant under the name `contestant`.
    latency.measure(submit, scheduler, workload, point, contestant)

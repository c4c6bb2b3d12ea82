"""Latency of compiled models against eager. Each model's results are checked before timing."""

import pytest

from refcompiler.testing.benchmark import latency
from refcompiler.testing.benchmark.plugin import replayed, selected_variants
from refcompiler.testing.benchmark.scheduler import Workload
from refcompiler.testing.runner.target import target_of

from . import workloads


def pytest_generate_tests(metafunc):
    # A device of another kind gets the small models.
    kind = target_of(metafunc.config).device.type
    cases = workloads.ON_DEVICE.get(kind, workloads.ON_DEVICE["cpu"])
    rows = latency.rows(
        [Workload(workloads.__name__, case) for case in cases], selected_variants(metafunc.config)
    )
    metafunc.parametrize(
        ("workload", "point", "contestant"), [pytest.param(*row, id=name) for name, row in rows]
    )


@replayed
@latency.may_not_submit
def test_latency(submit, scheduler, workload, point, contestant):
    # Saved runs record the variant under the name `contestant`.
    latency.measure(submit, scheduler, workload, point, contestant)

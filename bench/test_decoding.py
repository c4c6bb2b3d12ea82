"""Time to the first token and to each next one, and the GPU memory that compiling adds."""

from refcompiler.testing.benchmark import latency
from refcompiler.testing.benchmark.plugin import parametrize, replayed

from . import workloads


def pytest_generate_tests(metafunc):
    parametrize(metafunc, workloads.__name__, workloads.DECODING)


@replayed
@latency.may_not_submit
def test_decoding(submit, scheduler, workload, point, contestant):
    latency.measure(submit, scheduler, workload, point, contestant)

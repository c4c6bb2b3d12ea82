"""The pytest plugin of `bench/`: its options and fixtures."""

import importlib.util
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import pytest

from refcompiler.errors import RefCompilerError
from refcompiler.testing.benchmark import latency, variants
from refcompiler.testing.benchmark.comparison import Comparison
from refcompiler.testing.benchmark.generation import Generation
from refcompiler.testing.benchmark.scheduler import Scheduler, Workload
from refcompiler.testing.benchmark.variants import Variant
from refcompiler.testing.cases import Case, Cases
from refcompiler.testing.contracts import Contract
from refcompiler.testing.runner.target import target_of


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("refcompiler-bench", "backend benchmarks").addoption
    add(
        "--bench-gate",
        type=float,
        metavar="PERCENT",
        help="compare, and fail if a ratio to eager grew by more than this or a benchmark vanished",
    )
    add(
        "--bench-cases",
        action="store_true",
        help="time the cases in the given files as workloads, as `refcompiler bench` does",
    )
    add("--bench-peers", action="store_true", help="also time the device's other compilers")
    add(
        "--bench-beside",
        action="append",
        default=[],
        metavar="'NAME [KEY=VALUE ...]'",
        help="also time this backend; may be given several times",
    )
    add("--bench-chart", type=Path, metavar="PATH", help="draw the latencies, as .svg or .png")
    add(
        "--bench-jobs",
        type=int,
        default=1,
        metavar="N",
        help="how many models compile at once; they are still timed alone (default: 1)",
    )
    add("--bench-compile-once", action="store_true", help="do not measure the cached compile time")


def pytest_configure(config: pytest.Config) -> None:
    gate, chart = config.getoption("bench_gate"), config.getoption("bench_chart")
    if gate is not None and not 0 <= gate < math.inf:
        raise pytest.UsageError("--bench-gate takes a percentage of 0 or more, such as 15")
    if config.getoption("bench_jobs") < 1:
        raise pytest.UsageError("--bench-jobs must be 1 or more")
    if chart and chart.suffix not in (".svg", ".png"):
        raise pytest.UsageError(f"--bench-chart {chart}: the name must end in .svg or .png")
    if chart and importlib.util.find_spec("matplotlib") is None:
        raise pytest.UsageError("--bench-chart needs matplotlib: pip install 'refcompiler[chart]'")
    is_installed = hasattr(config.option, "benchmark_compare")
    if is_installed and not (config.getoption("help") or hasattr(config, "workerinput")):
        config.pluginmanager.register(Comparison(config), "refcompiler-comparison")


def selected_variants(config: pytest.Config, decoding: bool = False) -> list[Variant]:
    peers, beside = map(config.getoption, ("bench_peers", "bench_beside"))
    try:
        return variants.selected_variants(target_of(config), peers, beside, decoding)
    except RefCompilerError as error:
        raise pytest.UsageError(str(error)) from None


def parametrize(metafunc: pytest.Metafunc, module: str, cases: Mapping[str, list[Case]]) -> None:
    """Make a test for each of the device's cases and each variant. Other devices get the CPU's."""
    own = cases.get(target_of(metafunc.config).device.type, cases["cpu"])
    selected = selected_variants(metafunc.config, any(isinstance(x, Generation) for x in own))
    rows = latency.rows([Workload(module, x) for x in own], selected)
    metafunc.parametrize(
        ("workload", "point", "contestant"), [pytest.param(*row, id=name) for name, row in rows]
    )


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector: pytest.Module, obj: object) -> Generator[None, Any, Any]:
    """With `--bench-cases`, replace each case by the tests that time it."""
    made, config = (yield), collector.config
    if not config.getoption("bench_cases"):
        return made
    if not isinstance(obj, Cases):
        return [] if isinstance(obj, type) and issubclass(obj, Contract) else made
    device = target_of(config).device
    found = [Workload(x.job["module"], obj.get(x.name, device), x.job) for x in made]
    timed = [workload for workload in found if not workload.case.training]
    tests = [
        latency.OwnLatency.from_parent(collector, name=name, row=row)
        for name, row in latency.rows(timed, selected_variants(config))
    ]
    for test in tests:
        test.add_marker(replayed)
    return tests


def is_timing(config: Any) -> bool:
    """Whether timing is enabled. If not, each benchmark only checks that it works."""
    return not config._benchmarksession.disabled


@pytest.fixture(scope="session")
def scheduler(request: pytest.FixtureRequest) -> Iterator[Scheduler]:
    """A scheduler for the (workload, variant) pairs of all the selected tests."""
    scheduler = latency.scheduler_for(
        request.config, request.session.items, is_timing(request.config)
    )
    yield scheduler
    scheduler.close()


class _ReplayClock:
    """A fake clock for pytest-benchmark, advanced by the times measured in a worker process."""

    __name__ = __qualname__ = "replay"

    def __init__(self) -> None:
        self.now = 0.0

    def __call__(self) -> float:
        return self.now


_CLOCK = _ReplayClock()
replayed = pytest.mark.benchmark(timer=_CLOCK)


@pytest.fixture
def submit(benchmark: Any) -> Callable[..., None]:
    """Hands measured times to pytest-benchmark. The test must be marked `replayed`."""

    def submit(
        group: str, variant: Variant, samples: Sequence[float], figures: Mapping[str, Any]
    ) -> None:
        pending = iter(samples)

        def advance() -> None:
            _CLOCK.now += next(pending, 0)

        benchmark.group, p99 = group, float(numpy.percentile(samples, 99))
        benchmark.extra_info.update(figures, contestant=variant.label, role=variant.role, p99=p99)
        benchmark.pedantic(advance, rounds=len(samples))

    return submit

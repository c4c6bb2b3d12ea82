"""`refcompiler shrink` and `refcompiler fuzz`."""

import contextlib
import itertools
import threading
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from tqdm import tqdm

from refcompiler.errors import RefCompilerError, first_line
from refcompiler.testing.cases import Case, Cases
from refcompiler.testing.outcomes import Outcome, Result
from refcompiler.testing.runner import catalog
from refcompiler.testing.runner.isolation import Worker
from refcompiler.testing.runner.target import Target
from refcompiler.testing.shrinking import random_graphs, scripts, search
from refcompiler.testing.shrinking.capture import programs_of
from refcompiler.testing.shrinking.program import Program

_FUZZED_DTYPES = [
    *[torch.float32] * 3,
    *[torch.float16] * 2,
    torch.bfloat16,
    torch.int32,
    torch.int64,
]


class CannotShrink(RefCompilerError):
    """The case does not fail, or no single graph reproduces its failure."""


def shrink_case(name: str, target: Target, path: Path, timeout: float, seconds: float) -> None:
    """Run a failing case, shrink it for up to `seconds`, and write a reproducer to `path`."""
    entry, deadline = catalog.find(name), time.monotonic() + seconds
    holder = catalog.holder_of(entry.job)
    if not isinstance(holder, Cases):
        raise CannotShrink(f"{entry.id} is a test of several steps, with no one graph to shrink")
    with contextlib.closing(target.worker()) as worker:
        failure = worker.run({**entry.job, "all_frontends": True}, timeout)[0]
        print(f"{entry.id}: {failure.outcome.value} {_headline(failure)}")
        if not (failure.outcome.is_fault or failure.outcome is Outcome.UNSUPPORTED):
            raise CannotShrink(
                f"there is nothing to shrink: the outcome is {failure.outcome.value}"
            )
        case = holder.get(entry.id, target.reference_device)
        # A crash or a hang does not record its frontend, so try them all.
        frontends = [failure.frontend] if failure.frontend else target.adapter.doors
        programs = _sound_programs(case, target.reference_device)
        for program, frontend in ((x, each) for x in programs for each in frontends):
            setting = scripts.Setting(target, frontend, case.options, f"the case {entry.id}")
            trials = search.Trials(worker, setting, timeout)
            if search.is_same_fault(result := trials.run(program), failure):
                print(_shrink_and_write(program, result, trials, path, deadline, quiet=False))
                return
    raise CannotShrink(
        "no graph of the case fails by itself. The fault may lie in segment counts, in a promised "
        "dtype, in random draws, in a subgraph or between graphs"
    )


def _sound_programs(case: Case, device: torch.device) -> Iterator[Program]:
    """The case's graphs. Those of its pieces follow, for a backend that refuses the whole."""
    for each in itertools.chain([case], case.pieces()):
        try:
            programs = programs_of(each, device)
        except Exception as error:
            raise CannotShrink(f"Dynamo cannot capture the case: {first_line(error)}") from error
        yield from filter(search.is_sound, programs)


def fuzz(
    target: Target, seeds: range, folder: Path, jobs: int, timeout: float, seconds: float
) -> int:
    """Run a random graph per seed, and shrink each failure into `folder`. Returns their count."""
    warnings.simplefilter("ignore")  # PyTorch warns about some of the random ops
    dtypes = [d for d in _FUZZED_DTYPES if d in (target.adapter.dtypes or _FUZZED_DTYPES)]
    if not dtypes:
        raise CannotShrink(
            f"{target.adapter.name} claims none of the dtypes that graphs are made of"
        )
    pending, lock, deadline = iter(seeds), threading.Lock(), time.monotonic() + seconds
    outcomes: list[Outcome] = []
    workers = [target.worker(one_of=jobs) for _ in range(jobs)]
    stopping = threading.Event()

    def serve(worker: Worker) -> None:
        while time.monotonic() < deadline and not stopping.is_set():
            with lock:
                seed = next(pending, None)
            if seed is None:
                return
            frontend = target.adapter.doors[seed % len(target.adapter.doors)]
            setting = scripts.Setting(target, frontend, {}, f"the random graph of seed {seed}")
            trials = search.Trials(worker, setting, timeout)
            program = random_graphs.generate(seed, target.reference_device, dtypes)
            # Graphs are drawn on the CPU, and eager may lack one of their kernels on the device.
            result = trials.run(program) if search.is_sound(program) else Result(Outcome.SKIPPED)
            if stopping.is_set():  # its worker was killed
                return
            outcomes.append(result.outcome)
            if result.outcome.is_fault:
                path = folder / f"seed_{seed}.py"
                bar.write(
                    f"seed {seed}: {_shrink_and_write(program, result, trials, path, deadline)}"
                )
            bar.update()

    with (
        tqdm(total=len(seeds), unit="graph", disable=None) as bar,
        ThreadPoolExecutor(jobs) as pool,
    ):
        try:
            list(pool.map(serve, workers))
        finally:
            stopping.set()
            for worker in workers:
                worker.close()
            bar.write(_tally(outcomes))
    return sum(outcome.is_fault for outcome in outcomes)


def _tally(outcomes: list[Outcome]) -> str:
    counts = Counter(sorted(outcomes, key=lambda outcome: outcome.severity))
    return f"{len(outcomes)} graphs: {', '.join(f'{n} {o.value}' for o, n in counts.items())}"


def _shrink_and_write(
    program: Program,
    result: Result,
    trials: search.Trials,
    path: Path,
    deadline: float,
    quiet: bool = True,
) -> str:
    """Shrink, write the script and run it once. Returns the message for the user."""

    # Write each improvement at once, so that Ctrl-C loses nothing.
    def keep(smaller: Program, found: Result) -> None:
        scripts.write(path, smaller, trials.setting, found)
        if not quiet:
            print(f"  {_size(smaller)}", flush=True)

    keep(program, result)
    smallest, result = search.shrink(program, result, trials, deadline, keep)
    notes = [f"{result.outcome.value} {_headline(result)}", f"Wrote {path}: {_size(smallest)}."]
    if time.monotonic() > deadline:
        notes.append("Time ran out, so a smaller one may exist.")
    if not trials.fails_alone(path):
        notes.append("The script passes by itself: only the suite's own check sees the fault.")
    return "\n".join(notes)


def _size(program: Program) -> str:
    tensors = filter(torch.is_tensor, (*program.calls[0].values(), *program.weights.values()))
    counts = {
        "op": len(program.steps),
        "call": len(program.calls),
        "element": sum(tensor.numel() for tensor in tensors),
    }
    return ", ".join(f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items())


def _headline(result: Result) -> str:
    return result.message.partition("\n")[0]

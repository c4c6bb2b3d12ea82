"""Measures what share of a set of broken backends the suite catches.

    python -m tools.mutation_score tests.broken_backends [-j 2] [--tier standard] [--training]

The module has `MUTANTS`, a dict of `torch.compile` backends or adapters, each of which is also an
attribute of the module under its name. A mutant may have these attributes:

    ops       names of ATen ops, such as {"cat"}. It runs only on the cases in which eager calls
              one of them. Without it, it runs on every case.
    training  true if its fault is in gradients. It then runs only on the training cases.

A mutant is caught by the first case whose outcome is `wrong`. An exception does not count, since it
may be the mutant's own mistake. Nor does a case that `--control` gets wrong too: that is the
backend which the mutants are built on. The command exits with 1 if any mutant survives.

A survivor takes longest, since it runs on every case that reaches its ops. `--limit` stops it
early. The likeliest cases come first, and the score is then a lower bound.
"""

import argparse
import contextlib
import importlib
import math
import sys
import threading
import time
import unittest
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch

from refcompiler.testing.cases import TIERS, Cases
from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.runner import catalog, op_usage
from refcompiler.testing.runner.isolation import Worker

CPU = torch.device("cpu")
TIMEOUT = 300
SUITE = catalog.suite_folder()
CACHE_FOLDER = SUITE.parent / ".pytest_cache" / "d" / op_usage.CACHE_NAME  # shared with `--op`


def case_of(entry):
    """None for a contract, and for a case that cannot be made here."""
    holder = catalog.holder_of(entry.job)
    with contextlib.suppress(unittest.SkipTest):
        case = holder.get(entry.id, CPU) if isinstance(holder, Cases) else None
        if case and all(map(importlib.util.find_spec, case.needs)):
            return case
    return None


def candidates(mutant, entries, ops):
    """The cases that reach a mutant's ops. Those that consist mostly of these ops come first."""
    wanted, trains = set(getattr(mutant, "ops", ())), getattr(mutant, "training", False)

    def share(entry):
        if not wanted:  # a fault of no one op is likely one of aliasing or state
            return entry.job["module"].startswith("conformance.semantics")
        counts = ops[entry.id]
        own = sum(count for name, count in counts.items() if name.partition(".")[2] in wanted)
        return own**2 / (sum(counts.values()) + 1)

    entries = [entry for entry in entries if entry.training or not trains]
    # A contract's ops are not known, so it may reach any.
    reaching = [x for x in entries if not wanted or not ops[x.id] or share(x)]
    return sorted(reaching, key=share, reverse=True)


def first_catch(backend, entries, timeout, accuses_control, limit=math.inf):
    """The id of the case that catches a mutant, or None; and the other cases' outcomes."""
    outcomes, deadline = [], time.monotonic() + limit
    with contextlib.closing(Worker(backend, "cpu", threads=1)) as worker:
        for entry in entries:
            outcome = worker.run(entry.job, timeout)[0].outcome
            if outcome is Outcome.WRONG and not accuses_control(entry):
                return entry.id, outcomes
            outcomes.append(outcome)
            if time.monotonic() > deadline:
                break
    return None, outcomes


def main(options):
    warnings.simplefilter("ignore")
    mutants = importlib.import_module(options.module).MUTANTS
    mutants = {name: mutants[name] for name in options.only or mutants}
    tiers = TIERS[: TIERS.index(options.tier) + 1]
    entries = [
        entry
        for entry in catalog.entries_in(SUITE)
        if entry.tier in tiers and (options.training or not entry.training)
    ]
    ops = op_usage.of_built_in_cases({x.id: x.job for x in entries}, CPU, CACHE_FOLDER)

    control, lock = Worker(options.control, "cpu", threads=1), threading.Lock()

    def accuses_control(entry):
        with lock:
            is_wrong = control.run(entry.job, TIMEOUT)[0].outcome is Outcome.WRONG
        if is_wrong:
            print(f"{entry.id} does not count: {options.control} gets it wrong too", flush=True)
        return is_wrong

    def trial(name):
        reaching = candidates(mutants[name], entries, ops)
        case_id, outcomes = first_catch(
            f"{options.module}:{name}", reaching, TIMEOUT, accuses_control, options.limit
        )
        errors = sum(outcome.is_fault for outcome in outcomes)
        of_all = f" of {len(reaching)}" * (len(outcomes) < len(reaching))
        verdict = f"caught by {case_id}" if case_id else f"SURVIVED {len(outcomes)}{of_all} cases"
        print(f"{name}: {verdict}" + f" ({errors} errors)" * bool(errors), flush=True)
        return case_id is not None

    with contextlib.closing(control), ThreadPoolExecutor(options.jobs) as pool:
        caught = sum(pool.map(trial, mutants))
    print(f"The {options.tier} tier caught {caught} of {len(mutants)}: {caught / len(mutants):.0%}")
    return int(caught < len(mutants))


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("module", help="an importable module that has MUTANTS")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="just these mutants")
    parser.add_argument("--control", default="aot_eager", help="the mutants without their faults")
    parser.add_argument("--tier", choices=TIERS, default="standard")
    parser.add_argument("--training", action="store_true", help="use the training cases too")
    parser.add_argument("--limit", type=float, default=math.inf, help="seconds for each mutant")
    parser.add_argument("-j", "--jobs", type=int, default=1, help="how many mutants run at once")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    sys.exit(main(parse()))

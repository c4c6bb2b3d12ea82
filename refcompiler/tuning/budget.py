"""Autocast to an error budget: compiles repeatedly, keeping more nodes in float32 as needed."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import torch

from refcompiler import pipeline
from refcompiler.autocast import sensitivity
from refcompiler.autocast.planning import Plan
from refcompiler.calibration.batches import Data
from refcompiler.errors import warn
from refcompiler.runtime.module import CompiledModule
from refcompiler.tuning import accuracy


class Candidate(NamedTuple):
    plan: Plan
    module: CompiledModule
    kept: int  # nodes in float32 for the budget's sake
    error: float


def search(planned: pipeline.Compilation, data: Data) -> Candidate:
    """The candidate within the budget that keeps the fewest nodes in float32.

    If none is within it, the most accurate one. `planned` has run through `plan_precisions`.
    """
    assert planned.settings.autocast_tolerance is not None
    return _Search(planned, data, planned.settings.autocast_tolerance).run()


class _Search:
    """Ranks the nodes by sensitivity, then bisects on how many of the top ones stay in float32."""

    def __init__(self, planned: pipeline.Compilation, data: Data, tolerance: float) -> None:
        assert planned.plan is not None
        self.planned, self.plan, self.data, self.tolerance = planned, planned.plan, data, tolerance
        self.ranked = self.plan.lowered
        self.builds = 0
        self.best: Candidate | None = None

    def run(self) -> Candidate:
        total = len(self.ranked)
        if not self._meets_budget(0) and total:
            failing, passing = 0, self._rank()
            while not (met := self._meets_budget(passing)) and passing < total:
                failing, passing = passing, min(4 * passing, total)
            # Stop within 10% of the smallest passing count, to save builds.
            while met and passing - failing > max(1, passing // 10):
                middle = (failing + passing) // 2
                failing, passing = (
                    (failing, middle) if self._meets_budget(middle) else (middle, passing)
                )
        assert self.best is not None
        _, module, kept, error = self.best
        outcome = f"error {error:.3g} on {module.executor}, with {kept} more nodes in float32"
        if error > self.tolerance:
            hint = (
                ""
                if self.planned.settings.disable_tf32
                else "; disable_tf32 makes float32 more exact"
            )
            warn(
                f"autocast_tolerance={self.tolerance:g} cannot be met: the best is {outcome}{hint}"
            )
        verdict = "met" if error <= self.tolerance else "NOT met"
        note = f"budget {self.tolerance:g} {verdict}: {outcome}, after {self.builds} builds"
        assert module.precisions is not None
        module.precisions = dataclasses.replace(module.precisions, notes=(*self.plan.notes, note))
        return self.best

    def _rank(self) -> int:
        """Order the nodes, and guess how many must be kept."""
        settings = self.planned.settings
        in_half = self.plan.low == torch.float16 and not settings.use_fp32_acc
        with pipeline.plain_torch(self.planned.program.device):
            shares = sensitivity.shares(self.planned.functional, self.plan, self.data, in_half)
        self.ranked = sorted(shares, key=shares.__getitem__, reverse=True)
        tails = itertools.accumulate(shares[node] for node in reversed(self.ranked))
        return max(1, sum(math.sqrt(tail) > self.tolerance for tail in tails))

    def _meets_budget(self, count: int) -> bool:
        plan = self.plan.keeping(self.ranked[:count], "needed for the error budget")
        trial = self.planned.fork()
        trial.plan = plan
        module = trial.run().module
        error = accuracy.worst_error(self.planned, module, self.data)
        self.builds += 1
        found = Candidate(plan, module, count, error)
        self.best = min(self.best or found, found, key=self._cost)
        return error <= self.tolerance

    def _cost(self, candidate: Candidate) -> tuple[float, int]:
        return max(candidate.error, self.tolerance), candidate.kept

"""Tells, cheaply, whether weights have been written to.

A tensor's version counter sees nearly every in-place op. Two common writers bypass it: fused
optimizers, and batch norm in training mode. Writes through `.data` cannot be seen at all.
"""

import functools
import gc
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from refcompiler.torch_compat import version_of


class WeightGuard:
    """Remembers the state of some tensors, without keeping them alive."""

    def __init__(self, weights: Sequence[torch.Tensor], may_hold_statistics: bool) -> None:
        _count_fused_steps()
        self._stamps = _stamps(weights)
        self._counters = _batch_counters(weights) if may_hold_statistics else []
        self._batches = [version_of(counter) for counter, _ in self._counters]

    def changed(self, weights: Sequence[torch.Tensor]) -> set[int]:
        """The positions of those that have been written to, or moved."""
        stamps, batches = _stamps(weights), [version_of(counter) for counter, _ in self._counters]
        if stamps == self._stamps and batches == self._batches:
            return set()
        found = {
            i % len(weights)
            for i, (old, new) in enumerate(zip(self._stamps, stamps, strict=True))
            if old != new
        }
        for (_, statistics), old, new in zip(self._counters, self._batches, batches, strict=True):
            found.update(statistics if old != new else ())
        return found


def _stamps(weights: Sequence[torch.Tensor]) -> list[int]:
    """Every version, then every address. It runs on each call, so it uses `map` for speed."""
    return [*map(version_of, weights), *map(torch.Tensor.data_ptr, weights)]


def _batch_counters(weights: Sequence[torch.Tensor]) -> list[tuple[torch.Tensor, list[int]]]:
    """Each batch norm's `num_batches_tracked`, and the positions of its running statistics.

    Training bumps the counter's version but not the statistics'. Dynamo passes tensors without
    their modules, so each module's `_buffers` dict is found by scanning `gc.get_objects()`.
    """
    positions = {id(weight): index for index, weight in enumerate(weights)}
    found = []
    for holder in gc.get_objects():
        if type(holder) is dict and "running_mean" in holder:
            counter = holder.get("num_batches_tracked")
            statistics = [id(holder.get(name)) for name in ("running_mean", "running_var")]
            watched = [positions[key] for key in statistics if key in positions]
            if watched and isinstance(counter, torch.Tensor) and not counter.is_inference():
                found.append((counter, watched))
    return found


@functools.cache
def _count_fused_steps() -> None:
    """Install, once, a hook that bumps the versions of parameters after a fused optimizer step."""

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            if group.get("fused"):
                torch.autograd.graph.increment_version(
                    [p for p in group["params"] if p.grad is not None]
                )

    register_optimizer_step_post_hook(after_step)

"""Runs one case against one backend, in this process."""

import contextlib
import functools
import importlib
import traceback
import unittest
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from refcompiler import torch_compat
from refcompiler.errors import UnsupportedError, first_line
from refcompiler.testing.adapters import (
    EXPORT,
    TORCH_COMPILE,
    Adapter,
    Compiled,
    Placement,
    Request,
)
from refcompiler.testing.cases import Case, Dynamic, Guarded, Net, Random
from refcompiler.testing.gradients import WithGradients, requiring_gradients
from refcompiler.testing.oracle.comparison import Oracle, identical, record
from refcompiler.testing.outcomes import FellBack, Outcome, Refused, Result, Wrong, causes
from refcompiler.torch_compat import pytree


def run_case(case: Case, adapter: Adapter, device: torch.device, only_frontend: str = "") -> Result:
    """Run the case through each of the backend's frontends, and return the worst result."""
    frontends = [only_frontend] if only_frontend else _frontends(case, adapter)
    missing = "graph breaks" if case.breaks_graph else "recompilation"
    if reason := unclaimed(case, adapter) or (not frontends and missing):
        return Result(Outcome.SKIPPED, f"{adapter.name} does not claim {reason}")
    for package in case.needs:
        try:
            importlib.import_module(package)
        except Exception as why:  # a package built for another torch version can raise anything
            return Result(Outcome.SKIPPED, f"needs the package {package} ({first_line(why)})")
    oracle = oracle_for(case, adapter, device)
    unobserved: set[str] = set()
    results = {
        frontend: attempt(
            functools.partial(_check_frontend, frontend, case, adapter, device, oracle, unobserved)
        )
        for frontend in frontends
    }
    frontend, worst = max(results.items(), key=lambda pair: pair[1].outcome.severity)
    label = f"[{frontend}] " if len(adapter.doors) > 1 and worst.message else ""
    link = f"\nModelled on {case.link}" if case.link and worst.message else ""
    error, bound = oracle.closest or (None, None)
    return Result(
        worst.outcome, label + worst.message + link, error, bound, sorted(unobserved), frontend
    )


def _frontends(case: Case, adapter: Adapter) -> Sequence[str]:
    if case.breaks_graph or case.recompiles:
        return [frontend for frontend in adapter.doors if frontend == TORCH_COMPILE]
    return adapter.doors[:1] if case.one_frontend else adapter.doors


def oracle_for(case: Case, adapter: Adapter, device: torch.device) -> Oracle:
    return Oracle(
        lambda: WithGradients(case.build(device)) if case.training else case.build(device),
        lambda: case.calls(device),
        options={**adapter.backend_options, **case.options},
        tf32=adapter.tf32,
        half_accumulation=adapter.half_accumulation,
        observe=case.observe,
        output_dtypes=case.output_dtypes,
        protected=case.protected,
        exact_casts=case.exact_casts,
    )


def attempt(action: Callable[[], Any]) -> Result:
    """Run `action` with a fresh Dynamo and no gradients, and return its outcome."""
    return outcome_of(fresh_dynamo()(torch.no_grad()(action)))


def outcome_of(action: Callable[[], Any]) -> Result:
    """Run `action`, and turn any exception into an outcome."""
    try:
        action()
    except unittest.SkipTest as skip:
        return Result(Outcome.SKIPPED, str(skip))
    except FellBack as fallback:
        return Result(Outcome.FALLBACK, str(fallback))
    except Wrong as wrong:
        return Result(Outcome.WRONG, str(wrong))
    except Exception as error:
        chain = list(causes(error))
        for cause in chain:
            if isinstance(cause, Refused | UnsupportedError):
                return Result(Outcome.UNSUPPORTED, str(cause))
        outcome = Outcome.CRASHED if any(map(_is_out_of_memory, chain)) else Outcome.ERROR
        # Wrappers such as Dynamo's say only that something failed, so the root cause comes first.
        return Result(outcome, f"{first_line(chain[-1])}\n\n{traceback.format_exc(limit=-8)}")
    return Result(Outcome.PASSED)


@contextlib.contextmanager
def fresh_dynamo() -> Iterator[None]:
    torch.compiler.reset()
    # By default Dynamo may silently run eagerly on a compile error, at the recompile limit or for
    # an RNN, and the case would pass without testing the backend.
    strict = {"suppress_errors": False, "fail_on_recompile_limit_hit": True, "allow_rnn": True}
    # Dynamo also profiles its guards for a log, which takes a sixth of a small case's time.
    untimed = mock.patch("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0, create=True)
    with torch_compat.dynamo_config.patch(strict), untimed:
        yield


def _is_out_of_memory(error: BaseException) -> bool:
    on_host = "DefaultCPUAllocator" in str(error)
    return on_host or isinstance(error, MemoryError | torch.OutOfMemoryError)


def unclaimed(case: Case, adapter: Adapter) -> str | None:
    """A feature that the case needs and the adapter does not claim, or None."""
    dtypes = {leaf.dtype for leaf in case.leaves if isinstance(leaf, Random | torch.Tensor)}
    dtypes |= {case.model.dtype} if isinstance(case.model, Net) else set()
    if adapter.dtypes is not None and (missing := dtypes.difference(adapter.dtypes)):
        return ", ".join(sorted(map(str, missing)))
    if case.is_dynamic and not adapter.dynamic_shapes:
        return "dynamic shapes"
    if options := [name for name in case.options if not adapter.honours(name)]:
        return f"the option {', '.join(sorted(options))}"
    if (case.in_pytorch or case.accelerated) and not adapter.reports_segments:
        return "segment reporting"
    return None


def _check_frontend(
    frontend: str,
    case: Case,
    adapter: Adapter,
    device: torch.device,
    oracle: Oracle,
    unobserved: set[str],
) -> None:
    """Compile through one frontend and check the results. Raises `Wrong` or `FellBack`."""
    module = case.build(device)
    weights = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    [call] = case.calls(device, count=1)
    args, kwargs = requiring_gradients(call) if case.training else call
    request = Request(frontend, module, args, kwargs, case.leaves, case.options, case.training)
    with torch.set_grad_enabled(case.training):
        compiled = adapter.compile(request)
    if case.training:
        compiled = Compiled(WithGradients(module, compiled.run), compiled.placement)
    for name, tensor in module.state_dict().items():
        if name not in weights or not _unchanged(tensor, weights[name]):
            raise Wrong(f"compiling changed {name} in the caller's module")
    breaks = torch_compat.dynamo_counters["graph_break"]
    breaks.clear()
    check_calls(case, compiled, oracle, device, adapter.reuses_outputs)
    placement = compiled.placement()
    shown = {
        "calls": placement.graphs,
        "segments": placement.segments,
        "fallbacks": placement.fallbacks,
    }
    unobserved.update(name for name, value in shown.items() if value is None)
    if adapter.reports_segments and None in (placement.segments, placement.fallbacks):
        raise Wrong(f"{adapter.name} claims to report segments and fallbacks, but gave {placement}")
    _check_placement(case, frontend, placement)
    # Eager runs the op at a graph break. With no segments reported, only Dynamo's counter shows it.
    if (
        breaks
        and placement.graphs
        and not (placement.segments or case.breaks_graph or case.may_fall_back)
    ):
        raise FellBack(f"Dynamo broke the graph: {next(iter(breaks)).splitlines()[0]}")


def check_calls(
    case: Case, compiled: Compiled, oracle: Oracle, device: torch.device, reuses_outputs: bool
) -> None:
    """Check each call against the oracle, and that it leaves earlier outputs unchanged."""
    held: list[tuple[torch.Tensor, torch.Tensor]] = []
    for index, call in enumerate(case.calls(device)):
        actual, outputs = record(compiled.run, call, case.observe)
        try:
            oracle.check(index, actual)
            if not all(_unchanged(*pair) for pair in held):
                raise Wrong("it overwrote an output of an earlier call")
        except Wrong as wrong:
            raise Wrong(f"call {index + 1}: {wrong}") from None
        # Overwrite the outputs, as a caller may. That must not affect a later call.
        tensors = [x for x in pytree.tree_leaves(outputs) if isinstance(x, torch.Tensor)]
        for tensor in tensors:
            if 0 not in tensor.stride():
                tensor.detach().fill_(1)
        held += [(tensor, tensor.clone()) for tensor in tensors if not reuses_outputs]


def _unchanged(now: torch.Tensor, before: torch.Tensor) -> bool:
    same_kind = (now.dtype, now.shape, now.device) == (before.dtype, before.shape, before.device)
    return same_kind and (torch.equal(now, before) or bool(identical(now, before).all()))


def _check_placement(case: Case, frontend: str, placement: Placement) -> None:
    """Check the number of compilations, the segments and the fallbacks against the case."""
    # Dynamo specializes on a size of 1, so a range that includes 1 may compile a second graph.
    ranges = [size for leaf in case.leaves if isinstance(leaf, Random) for size in leaf.shape]
    has_one = any(isinstance(size, Dynamic) and size.min < 2 for size in ranges)
    allowed = 2 if has_one and frontend != EXPORT else 1
    guarded = frontend != EXPORT and any(isinstance(size, Guarded) for size in ranges)
    if case.is_dynamic and not guarded and (placement.graphs or 0) > allowed:
        raise Wrong(f"it compiled {placement.graphs} times for one range of shapes")
    if placement.graphs == 0 and not case.may_fall_back:
        raise FellBack("the backend was never called")
    if placement.fallbacks is None:
        return

    def among(ops: Any, name: str) -> bool:
        return any(name in op.split(".") for op in ops)

    inside = {op for segment in placement.segments or () for op in segment}
    for name in case.in_pytorch:
        if among(inside, name) or not among(placement.fallbacks, name):
            raise Wrong(f"{name} must run in PyTorch, but the segments hold {sorted(inside)}")
    unexpected = {
        op: reason
        for op, reason in placement.fallbacks.items()
        if any(among([op], name) for name in case.accelerated)
        or not (case.may_fall_back or any(among([op], name) for name in case.in_pytorch))
    }
    if unexpected:
        raise FellBack("; ".join(f"{op}: {reason}" for op, reason in unexpected.items()))
    if placement.segments is None:
        return
    for name in case.accelerated:
        if not among(inside, name):
            raise Wrong(f"no segment holds {name}; they hold {sorted(inside)}")
    copies = (placement.graphs or 1) if case.is_dynamic else 1
    if case.segments is not None and len(placement.segments) != case.segments * copies:
        found = [sorted(segment) for segment in placement.segments]
        raise Wrong(f"expected {case.segments * copies} segments, but found {len(found)}: {found}")

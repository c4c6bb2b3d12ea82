"""Runs one case against one backend, in this process."""

import contextlib
import dataclasses
import functools
import importlib
import traceback
import unittest
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from refcompiler import torch_compat
from refcompiler.errors import UnsupportedError, first_line
from refcompiler.testing import progress, requirements
from refcompiler.testing.adapters import Adapter, Compiled, Request
from refcompiler.testing.cases import Case
from refcompiler.testing.contracts import Contract
from refcompiler.testing.gradients import WithGradients, requiring_gradients
from refcompiler.testing.oracle import dispatch
from refcompiler.testing.oracle.comparison import Oracle
from refcompiler.testing.oracle.records import Call, copy_of, is_unchanged, record
from refcompiler.testing.oracle.references import moved
from refcompiler.testing.oracle.runs import tightening
from refcompiler.testing.outcomes import (
    FellBack,
    Outcome,
    Refused,
    Result,
    Unclaimed,
    Wrong,
    causes,
    gravity,
)
from refcompiler.testing.runner import claims, devices, placement
from refcompiler.torch_compat import pytree

_CAPTURING = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}


@dataclasses.dataclass
class _Seen:
    """What the suite could observe of a backend, over all its frontends."""

    unobserved: set[str] = dataclasses.field(default_factory=set)
    dispatched: set[str] | None = None


def run_case(case: Case, adapter: Adapter, device: torch.device, only_frontend: str = "") -> Result:
    """Run a case. One op that the backend refuses must not hide a wrong result of another."""
    result = _run_whole(case, adapter, device, only_frontend)
    for piece in case.pieces() if result.outcome is Outcome.UNSUPPORTED else ():
        piece = dataclasses.replace(piece, requirement=case.requirement)
        found = _run_whole(piece, adapter, device, result.frontend)
        if found.outcome is Outcome.WRONG:
            refusal = result.message.partition("\n")[0]
            note = f"\nFound in a piece of the case. The backend refuses the whole: {refusal}"
            whole: Any = {x: getattr(result, x) for x in ("requirements", "ops", "computes")}
            return dataclasses.replace(found, message=found.message + note, **whole)
    return result


def _run_whole(case: Case, adapter: Adapter, device: torch.device, only_frontend: str) -> Result:
    """Run the case through each of the backend's frontends, and return the worst result."""
    facts: dict[str, Any] = {"requirements": claims.needed(case)}
    progress.note(**facts)
    try:
        claims.require_profiles(facts["requirements"], adapter, case)
        _require_packages(case)
        with progress.stage("eager"), devices.without_foreign_autocast(adapter, device):
            oracle = oracle_for(case, adapter, device)
        facts = {
            "requirements": claims.cited(case, oracle),
            "ops": oracle.ops,
            "computes": any(map(dispatch.computes, oracle.ops)),
        }
        progress.note(**facts)
        claims.require_profiles(claims.needed(case, oracle), adapter)
        claims.require_features(case, adapter)
    except unittest.SkipTest as skip:
        return dataclasses.replace(_result_of(skip), **facts)
    seen = _Seen()
    with torch_compat.dynamo_config.patch(_CAPTURING if case.captures_data else {}):
        results = {
            frontend: attempt(
                functools.partial(_check_frontend, frontend, case, adapter, device, oracle, seen)
            )
            for frontend in ([only_frontend] if only_frontend else claims.frontends(case, adapter))
        }
    frontend, worst = max(results.items(), key=lambda pair: _badness(pair[1]))
    label = f"[{frontend}] " if len(adapter.doors) > 1 and worst.message else ""
    link = f"\nModelled on {case.link}" if case.link and worst.message else ""
    error, bound = oracle.closest or (None, None)
    return dataclasses.replace(
        worst,
        message=label + worst.message + link,
        error=error,
        bound=bound,
        unobserved=sorted(seen.unobserved),
        frontend=frontend,
        violates=_violated([*results.values()], facts["requirements"][0]),
        dispatched=None if seen.dispatched is None else sorted(seen.dispatched),
        **facts,
    )


def run_contract(contract: Contract, adapter: Adapter, device: torch.device) -> Result:
    cited = [contract.requirement]
    progress.note(requirements=cited)

    def run() -> None:
        claims.require_profiles(cited, adapter)
        if not devices.has_eager_kernels(device):
            raise unittest.SkipTest(f"it needs eager kernels on {device.type}")
        contract.adapter, contract.device = adapter, device
        contract.reference_device = devices.of_references(adapter, device)
        torch.manual_seed(0)
        with progress.stage("first call"):
            _run_and_clean_up(contract)

    result = attempt(run)
    return dataclasses.replace(result, requirements=cited, violates=_violated([result], *cited))


def _run_and_clean_up(test: unittest.TestCase) -> None:
    """`debug` raises a test's failure, but then cleans nothing up for the next case."""
    test.tearDown = tear_down = mock.Mock(wraps=test.tearDown)  # type: ignore[method-assign]
    try:
        test.debug()
    except Exception:
        with contextlib.suppress(Exception):
            if not tear_down.called:
                tear_down()
        test.doCleanups()
        raise


def _badness(result: Result) -> tuple[int, ...]:
    return result.outcome.severity, *(gravity(result.kind, result.severity) if result.kind else ())


def _violated(results: list[Result], main: str) -> list[str]:
    """A wrong value in a case about, say, dynamic shapes violates that requirement too."""
    found = {number for result in results for number in result.violates}
    is_basic = requirements.CORE in map(requirements.profile_of, found)
    is_added = is_basic and requirements.profile_of(main) != requirements.CORE
    return sorted(found | {main} if is_added else found)


def _require_packages(case: Case) -> None:
    for package in case.needs:
        try:
            importlib.import_module(package)
        except Exception as why:  # a package built for another torch version can raise anything
            raise unittest.SkipTest(f"needs the package {package} ({first_line(why)})") from None


def oracle_for(case: Case, adapter: Adapter, device: torch.device) -> Oracle:
    home = devices.of_references(adapter, device)
    return Oracle(
        lambda: WithGradients(case.build(home)) if case.training else case.build(home),
        lambda: case.calls(home),
        options={**tightening(adapter.backend_options), **case.options},
        tf32=adapter.tf32,
        half_accumulation=adapter.half_accumulation,
        observe=case.observe,
        output_dtypes=case.output_dtypes,
        protected=case.protected,
        exact_casts=case.exact_casts,
        bundled=case.bundled,
        profiles=adapter.claimed_profiles(),
        device=home,
    )


def attempt(action: Callable[[], Any]) -> Result:
    """Run `action` with a fresh Dynamo and no gradients, and return its outcome."""
    return outcome_of(fresh_dynamo()(torch.no_grad()(action)))


def outcome_of(action: Callable[[], Any]) -> Result:
    """Run `action`, and turn any exception into an outcome."""
    try:
        action()
    except Exception as error:
        return _result_of(error)
    return Result(Outcome.PASSED)


def _result_of(error: Exception) -> Result:
    if isinstance(error, unittest.SkipTest):
        return Result(Outcome.SKIPPED, str(error), unclaimed=isinstance(error, Unclaimed))
    if isinstance(error, FellBack):
        return Result(Outcome.FALLBACK, str(error))
    chain, stage = list(causes(error)), progress.stage_of(error)
    if isinstance(error, Wrong):
        fault: Any = {name: getattr(error, name) for name in ("kind", "severity", "violates")}
        return Result(Outcome.WRONG, str(error), stage=stage, **fault)
    # `torch.compile` compiles during a call, and says so in the error that it raises.
    if stage in _CALL_STAGES and any(map(torch_compat.is_compile_error, chain)):
        stage = "compile"
    for cause in chain:
        if isinstance(cause, Refused | UnsupportedError):
            return Result(Outcome.UNSUPPORTED, str(cause), stage=stage)
    outcome = Outcome.CRASHED if any(map(_is_out_of_memory, chain)) else Outcome.ERROR
    # Wrappers such as Dynamo's say only that something failed, so the root cause comes first.
    message = f"{first_line(chain[-1])}\n\n{traceback.format_exc(limit=-8)}"
    return Result(outcome, message, stage=stage, violates=["1.5"])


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


def _check_frontend(
    frontend: str, case: Case, adapter: Adapter, device: torch.device, oracle: Oracle, seen: _Seen
) -> None:
    """Compile through one frontend and check the results. Raises `Wrong` or `FellBack`."""
    with progress.stage("compile"):
        compiled = _compile(frontend, case, adapter, device, oracle.device)
    breaks = torch_compat.dynamo_counters["graph_break"]
    breaks.clear()
    last_call = None if adapter.emulates(device) else _Watched(oracle, seen)
    check_calls(case, compiled, oracle, device, adapter.reuses_outputs, last_call)
    with progress.stage("placement"):
        found = compiled.placement()
        shown = {
            "calls": found.graphs,
            "segments": found.segments,
            "fallbacks": found.fallbacks,
            "dispatch": last_call,
        }
        seen.unobserved.update(name for name, value in shown.items() if value is None)
        if seen.dispatched == set():  # a CUDA graph replays fallbacks without the dispatcher
            left = [dispatch.dotted(op).split(".")[:2] for op in found.fallbacks or ()]
            seen.dispatched = set(filter(dispatch.computes, (".".join(x) for x in left if x[1:])))
        placement.check(case, adapter, frontend, found, breaks)


@dataclasses.dataclass
class _Watched:
    """Wraps a function so that it notes the ops that PyTorch's dispatcher runs for it."""

    oracle: Oracle
    seen: _Seen

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with dispatch.events() as calls:
            outputs = function(*args, **kwargs)
        ran = dispatch.computing_ops(calls, self.oracle.ops)
        self.seen.dispatched = ran | (self.seen.dispatched or set())
        return outputs


def _compile(
    frontend: str, case: Case, adapter: Adapter, device: torch.device, home: torch.device
) -> Compiled:
    module, on_cpu = case.build(home), home != device
    weights = {name: x.clone() for name, x in module.state_dict().items()}
    if on_cpu:
        devices.move_weights(module, device)
    if case.breaks_graph and not devices.has_eager_kernels(device):
        raise unittest.SkipTest(f"it needs eager kernels on {device.type}")
    [call] = _calls(case, device, home, count=1)
    if on_cpu and not (weights or any(map(torch.is_tensor, pytree.tree_leaves(call)))):
        raise unittest.SkipTest(f"it has no tensor to put on {device.type}")
    args, kwargs = requiring_gradients(call) if case.training else call
    request = Request(frontend, module, args, kwargs, case.leaves, case.options, case.training)
    with torch.set_grad_enabled(case.training):
        compiled = adapter.compile(request)
    for name, x in module.state_dict(keep_vars=True).items():
        if name not in weights or not is_unchanged(x.cpu() if on_cpu else x, weights[name]):
            message = f"compiling changed {name} in the caller's module"
            raise Wrong(message, kind="mutation", violates=["1.4"])
    if case.training:
        return Compiled(WithGradients(module, compiled.run), compiled.placement)
    return compiled


def _calls(
    case: Case, device: torch.device, home: torch.device, count: int | None = None
) -> list[Call]:
    calls = case.calls(home, count)
    return calls if home == device else [moved(call, device) for call in calls]


_CALL_STAGES = _FIRST, _LATER, _RESIZED = "first call", "later call", "other shape"


def check_calls(
    case: Case,
    compiled: Compiled,
    oracle: Oracle,
    device: torch.device,
    reuses_outputs: bool,
    last_call: Callable[..., Any] | None = None,
) -> None:
    """Check each call against the oracle, and that it leaves earlier outputs unchanged.

    `last_call` is given the compiled function and the last call's arguments, and makes that call.
    """
    calls, on_cpu = _calls(case, device, oracle.device), device != oracle.device
    shapes = [[getattr(x, "shape", None) for x in pytree.tree_leaves(call)] for call in calls]
    keeps_outputs = requirements.ALIASING in oracle.profiles and not reuses_outputs
    held: list[tuple[torch.Tensor, torch.Tensor]] = []
    faults: list[Wrong] = []
    for index, call in enumerate(calls):
        run = compiled.run
        if last_call and index == len(calls) - 1:
            run = functools.partial(last_call, run)
        stage = _RESIZED if shapes[index] != shapes[0] else _LATER if index else _FIRST
        outputs = None
        try:
            with progress.stage(stage):
                actual, outputs = record(run, call, case.observe, on_cpu)
                oracle.check(index, actual)
                if not all(is_unchanged(x.cpu() if on_cpu else x, was) for x, was in held):
                    message = "it overwrote an output of an earlier call"
                    raise Wrong(message, kind="alias", violates=["3.3"])
        except Wrong as wrong:
            wrong.args = (f"call {index + 1}: {wrong}",)
            faults.append(wrong)
            # After a fault outside the core profile, go on to see whether the core holds.
            if requirements.CORE in map(requirements.profile_of, wrong.violates):
                break
        # Overwrite the outputs, as a caller may. That must not affect a later call.
        tensors = [x for x in pytree.tree_leaves(outputs) if isinstance(x, torch.Tensor)]
        for x in tensors:
            if 0 not in x.stride() and not faults:
                with torch.no_grad():
                    x.copy_(torch.ones(x.shape, dtype=x.dtype, device=oracle.device))
        held += [(x, copy_of(x, on_cpu)) for x in tensors if keeps_outputs]
    if faults:
        raise Wrong.worst_of(faults)

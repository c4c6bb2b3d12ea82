"""Which requirements a case cites, and whether the backend claims what the case needs."""

import unittest
from collections.abc import Sequence

import torch

from refcompiler.testing import requirements
from refcompiler.testing.adapters import TORCH_COMPILE, Adapter
from refcompiler.testing.cases import Case, Net, Random
from refcompiler.testing.oracle.comparison import Oracle
from refcompiler.testing.oracle.runs import autocast_dtype
from refcompiler.testing.outcomes import Unclaimed


def needed(case: Case, oracle: Oracle | None = None) -> list[str]:
    """The requirements that a case cannot run without, the main one first.

    Some show only when eager runs it. With no `oracle` they are left out.
    """
    is_partitioned = case.in_pytorch or case.accelerated or "torch_executed_ops" in case.options
    holds = {
        "5.1": case.training,
        "6.3": autocast_dtype(case.options),
        "6.1": is_partitioned,
        "6.2": case.options and not (is_partitioned or autocast_dtype(case.options)),
        "4.1": case.is_dynamic,
        "7.1": case.breaks_graph,
        "7.2": case.recompiles,
        "3.2": oracle and oracle.writes and not case.training,
        "2.1": oracle and oracle.has_special_inputs,
        "8.3": oracle and oracle.is_quantized and not case.requirement,
    }
    found = [number for number, is_so in holds.items() if is_so]
    return [*dict.fromkeys([*found, *filter(None, [case.requirement])])] or ["1.1"]


def cited(case: Case, oracle: Oracle) -> list[str]:
    """`needed`, and then what is checked only for a backend that claims it."""
    eager = oracle.eager[0]
    holds = {
        "2.1": oracle.has_special_results,
        "3.1": any(first.startswith("output") for first, _ in eager.sharing),
        "4.2": case.is_dynamic,
        "6.1": case.segments is not None,
    }
    return [*dict.fromkeys([*needed(case, oracle), *(x for x, is_so in holds.items() if is_so)])]


def require_profiles(numbers: Sequence[str], adapter: Adapter, case: Case | None = None) -> None:
    for profile in map(requirements.profile_of, numbers):
        # A training case is collected only if it is claimed, or named on the command line.
        if profile not in (*adapter.claimed_profiles(), requirements.TRAINING):
            feature = case and _missing_feature(case, adapter)
            what = feature or f"the profile {profile}"
            raise unittest.SkipTest(f"{adapter.name} does not claim {what}")


def require_features(case: Case, adapter: Adapter) -> None:
    if feature := _missing_feature(case, adapter):
        raise Unclaimed(f"{adapter.name} does not claim {feature}")


def _missing_feature(case: Case, adapter: Adapter) -> str | None:
    needs = "graph breaks" if case.breaks_graph else "recompilation"
    return _unclaimed(case, adapter) or (None if frontends(case, adapter) else needs)


def frontends(case: Case, adapter: Adapter) -> Sequence[str]:
    if case.breaks_graph or case.recompiles:
        return [frontend for frontend in adapter.doors if frontend == TORCH_COMPILE]
    return adapter.doors[:1] if case.one_frontend else adapter.doors


def _unclaimed(case: Case, adapter: Adapter) -> str | None:
    """A feature that the case needs and the adapter does not claim, or None."""
    dtypes = {leaf.dtype for leaf in case.leaves if isinstance(leaf, Random | torch.Tensor)}
    dtypes |= {case.model.dtype} if isinstance(case.model, Net) else set()
    if adapter.dtypes is not None and (missing := dtypes.difference(adapter.dtypes)):
        return ", ".join(sorted(map(str, missing)))
    if case.is_dynamic and requirements.DYNAMIC_SHAPES not in adapter.claimed_profiles():
        return "dynamic shapes"
    if options := [name for name in case.options if not adapter.honours(name)]:
        return f"the option {', '.join(sorted(options))}"
    if (case.in_pytorch or case.accelerated) and not adapter.reports_segments:
        return "segment reporting"
    return None


def counts_segments(adapter: Adapter) -> bool:
    """Whether it claims to partition as Torch-TensorRT does. Others may cut as they like."""
    is_claimed = requirements.TORCH_TENSORRT in adapter.claimed_profiles()
    return is_claimed and (adapter.forced_fallback or adapter.profiles is not None)

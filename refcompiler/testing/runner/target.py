"""The backend and the device that a run tests, from its command line."""

import dataclasses
import functools
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import pytest
import torch

from refcompiler.errors import RefCompilerError
from refcompiler.testing import adapters
from refcompiler.testing.adapters.backend_options import parse_options
from refcompiler.testing.results import report
from refcompiler.testing.runner import devices
from refcompiler.testing.runner.isolation import Worker


@dataclasses.dataclass(frozen=True)
class Target:
    backend: str  # as given on the command line
    adapter: adapters.Adapter
    device: torch.device
    options: Sequence[str] = ()  # as given: key=value
    # The attributes of the adapter that the command line replaces.
    claims: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def choose(
        cls,
        backend: str,
        device: str | None,
        options: Sequence[str],
        worker: int = 0,
        *,
        profiles: Sequence[str] = (),
        training: bool = False,
        cpu_references: bool = False,
    ) -> "Target":
        """Load the adapter. Unless `device` names one GPU, xdist workers share out the GPUs."""
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # for module:attribute, as `python -m pytest` would
        adapter = adapters.load(backend, parse_options(options))
        claims: dict[str, Any] = {"cpu_references": True} if cpu_references else {}
        if profiles:
            claims["profiles"] = [x for names in profiles for x in names.split(",")]
        if training:
            claims["training"] = True
        vars(adapter).update(claims)
        adapter.claimed_profiles()  # to refuse an unknown one now
        return cls(backend, adapter, devices.choose(device, adapter, worker), options, claims)

    @property
    def arguments(self) -> list[str]:
        """The command-line arguments that select this target again."""
        options = [word for pair in self.options for word in ("--backend-option", pair)]
        options += [f"--profile={name}" for name in self.claims.get("profiles", ())]
        options += ["--cpu-references"] * ("cpu_references" in self.claims)
        return ["--backend", self.backend, *options, "--device", str(self.device)]

    def worker(self, one_of: int = 1) -> Worker:
        """A new worker. If it is one of several, it gets an equal share of the CPU threads."""
        threads = max((os.cpu_count() or 1) // one_of, 1) if one_of > 1 else None
        return Worker(self.backend, str(self.device), threads, self.options, claims=self.claims)

    @property
    def reference_device(self) -> torch.device:
        return devices.of_references(self.adapter, self.device)

    @property
    def executor(self) -> str:
        return self.adapter.executor(self.device)

    @functools.cached_property
    def environment(self) -> dict[str, str]:
        try:
            return report.environment(self.adapter, self.device)
        except RefCompilerError as error:
            raise pytest.UsageError(str(error)) from None

    def __str__(self) -> str:
        details = ", ".join(f"{name} {value}" for name, value in self.environment.items())
        return f"backend: {self.adapter.name}, executor: {self.executor} ({details})"


_KEY = pytest.StashKey[Target]()


def target_of(config: pytest.Config) -> Target:
    if _KEY not in config.stash:
        backend, device, options = map(config.getoption, ("backend", "device", "backend_option"))
        worker = getattr(config, "workerinput", {}).get("workerid", "gw0")
        try:
            index = int(re.sub(r"\D", "", worker) or 0)
            config.stash[_KEY] = Target.choose(
                backend,
                device,
                options,
                index,
                profiles=config.getoption("profile"),
                training=config.getoption("training"),
                cpu_references=config.getoption("cpu_references"),
            )
        except RefCompilerError as error:
            raise pytest.UsageError(str(error)) from None
    return config.stash[_KEY]

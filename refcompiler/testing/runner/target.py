"""The backend and the device that a run tests, from its command line."""

import dataclasses
import functools
import os
import re
import sys
from collections.abc import Sequence

import pytest
import torch

from refcompiler.errors import OptionError, RefCompilerError
from refcompiler.testing import adapters
from refcompiler.testing.adapters.backend_options import parse_options
from refcompiler.testing.results import report
from refcompiler.testing.runner.isolation import Worker


@dataclasses.dataclass(frozen=True)
class Target:
    backend: str  # as given on the command line
    adapter: adapters.Adapter
    device: torch.device
    options: Sequence[str] = ()  # as given: key=value

    @classmethod
    def choose(
        cls, backend: str, device: str | None, options: Sequence[str], worker: int = 0
    ) -> "Target":
        """Load the adapter. Unless `device` names one GPU, xdist workers share out the GPUs."""
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # for module:attribute, as `python -m pytest` would
        adapter = adapters.load(backend, parse_options(options))
        return cls(backend, adapter, _device(device, adapter, worker), options)

    @property
    def arguments(self) -> list[str]:
        """The command-line arguments that select this target again."""
        options = [word for pair in self.options for word in ("--backend-option", pair)]
        return ["--backend", self.backend, *options, "--device", str(self.device)]

    def worker(self, one_of: int = 1) -> Worker:
        """A new worker. If it is one of several, it gets an equal share of the CPU threads."""
        threads = max((os.cpu_count() or 1) // one_of, 1) if one_of > 1 else None
        return Worker(self.backend, str(self.device), threads, self.options)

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
            config.stash[_KEY] = Target.choose(backend, device, options, index)
        except RefCompilerError as error:
            raise pytest.UsageError(str(error)) from None
    return config.stash[_KEY]


def _device(name: str | None, adapter: adapters.Adapter, worker: int) -> torch.device:
    gpus = torch.cuda.device_count()
    if name is None:
        preferred = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
        name = next((kind for kind in preferred if kind in adapter.devices), "cuda")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise OptionError(f"--device {name}: expected cpu, cuda or cuda:N") from None
    if device.type not in adapter.devices:
        raise OptionError(f"--device {name}: {adapter.name} runs on {', '.join(adapter.devices)}")
    if device.type != "cuda":
        return torch.device(device.type)
    if (device.index or 0) >= gpus:
        raise OptionError(f"--device {name}: PyTorch sees {gpus} GPUs")
    return torch.device("cuda", worker % gpus if device.index is None else device.index)

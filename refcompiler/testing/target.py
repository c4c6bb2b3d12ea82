"""The backend and the device that a pytest run tests, from its command line."""

import dataclasses
import functools
import os
import sys

import pytest
import torch

from refcompiler.errors import RefCompilerError
from refcompiler.testing import adapters, report


@dataclasses.dataclass(frozen=True)
class Target:
    backend: str  # as given
    adapter: adapters.Adapter
    device: torch.device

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
        backend = config.getoption("backend")
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # for module:attribute, as `python -m pytest` would
        try:
            adapter = adapters.load(backend)
        except RefCompilerError as error:
            raise pytest.UsageError(str(error)) from None
        config.stash[_KEY] = Target(backend, adapter, _device(config.getoption("device"), adapter))
    return config.stash[_KEY]


def _device(name: str | None, adapter: adapters.Adapter) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() and "cuda" in adapter.devices else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise pytest.UsageError(f"--device {name}: expected cpu, cuda or cuda:N") from None
    if device.type not in adapter.devices:
        raise pytest.UsageError(
            f"--device {name}: {adapter.name} runs on {', '.join(adapter.devices)}"
        )
    if device.type != "cuda":
        return torch.device(device.type)
    if (device.index or 0) >= torch.cuda.device_count():
        raise pytest.UsageError(f"--device {name}: PyTorch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", device.index or 0)

import warnings

import pytest
import torch

import refcompiler
from refcompiler.partitioning.partitioner import NO_ENGINE
from refcompiler.runtime.build_pool import SIMULATOR_WARNING


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch._dynamo.reset()
    with torch.no_grad(), warnings.catch_warnings():
        # A warning of ours that a test does not expect is a failure.
        warnings.filterwarnings("error", category=refcompiler.RefCompilerWarning)
        warnings.filterwarnings("ignore", SIMULATOR_WARNING)
        warnings.filterwarnings("ignore", NO_ENGINE)  # many tests compile one unsupported op
        yield


@pytest.fixture(autouse=True)
def same_output_everywhere(monkeypatch):
    """Tests read what a pytest of their own prints, and it takes its style from the environment."""
    monkeypatch.setenv("CI", "true")  # failures are then repeated whole in the summary
    for name in ("FORCE_COLOR", "PY_COLORS", "PYTEST_ADDOPTS", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)

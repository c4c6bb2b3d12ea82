"""Which library is loaded, and how builds differ between libraries and GPUs."""

import functools
import sys
import types
from unittest import mock

import pytest
import tensorrt_rtx
import torch

from refcompiler import RefCompilerError, RefCompilerWarning
from refcompiler.cli import doctor
from refcompiler.conversion import builder, library
from refcompiler.options.settings import Settings
from refcompiler.runtime import build_pool
from refcompiler.runtime.segment import Built

from .test_simulator_against_engine import X, translated


@pytest.fixture
def install(monkeypatch):
    """Returns a function that installs a `tensorrt` of some version, made of RTX's classes."""

    def install(version, choice=""):
        standard = types.ModuleType("tensorrt")
        vars(standard).update(vars(tensorrt_rtx), __version__=version)
        del standard.IRuntimeCache
        monkeypatch.setitem(sys.modules, "tensorrt", standard)
        monkeypatch.setenv(library.CHOICE, choice)

    monkeypatch.setattr(library, "_load", functools.cache(library.Library))
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    return install


@pytest.mark.parametrize(
    ("version", "choice", "gpu", "is_rtx"),
    [
        ("10.11.0.33", "", True, False),
        ("10.11.0.33", "", False, True),
        ("11.0.0.114", "tensorrt-rtx", True, True),
        ("11.0.0.114", "tensorrt", True, False),
        ("10.9.0.34", "tensorrt_rtx", True, True),
    ],
)
def test_the_library_that_is_chosen(install, version, choice, gpu, is_rtx):
    install(version, choice)
    assert library.load(gpu).is_rtx == is_rtx


def test_an_old_standard_library_gives_way_to_rtx_with_a_warning(install):
    install("10.9.0.34")
    with pytest.warns(RefCompilerWarning, match=r"10.9.0.34 is older than 10.11, so TensorRT-RTX"):
        assert library.load(True).is_rtx


@pytest.mark.parametrize("impostor", [tensorrt_rtx, types.ModuleType("tensorrt")])
def test_another_module_under_the_name_tensorrt_is_passed_over(install, monkeypatch, impostor):
    install("11.0")
    monkeypatch.setitem(sys.modules, "tensorrt", impostor)
    assert library.load(True).is_rtx


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("tensorrt", r"older than 10.11.*pip install 'tensorrt>=10.11'"),
        ("trt", "REFCOMPILER_TENSORRT must be tensorrt or tensorrt_rtx, not 'trt'"),
    ],
)
def test_a_choice_that_cannot_be_honoured_is_refused(install, choice, message):
    install("10.10.0.31", choice)
    with pytest.raises(RefCompilerError, match=message):
        library.load(True)


def test_the_standard_library_builds_one_engine_at_a_time(install):
    install("10.11")
    translation, held = translated(lambda net, x: x + 1, [X], gpu=True), []
    net = translation.net
    net.builder = mock.Mock()
    net.builder.build_serialized_network = lambda *_: (
        held.append(net.library.building.locked()) or b""
    )
    builder.build(translation)
    assert held == [True]


def test_a_stored_version_compatible_engine_may_load_its_runtime(install, monkeypatch):
    install("10.11")
    standard = library.load(True)
    standard.runtime = types.SimpleNamespace(engine_host_code_allowed=False)
    monkeypatch.setattr(library, "load", lambda gpu: standard)
    monkeypatch.setattr(build_pool, "Engine", lambda *_: standard.runtime.engine_host_code_allowed)
    for allowed in (False, True):
        settings = Settings(device=torch.device("cpu"), version_compatible=allowed)
        assert (
            build_pool.BuildPool({}, settings, None)._load(Built(None, b""), torch.fx.Graph())
            is allowed
        )


@pytest.mark.parametrize(("capability", "targets"), [((7, 5), ["SM75"]), ((9, 0), [])])
def test_rtx_builds_for_turing_if_that_is_the_gpu(capability, targets, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    net = translated(lambda net, x: x + 1, [X], gpu=False).net
    config = net.builder.create_builder_config()
    builder._configure(config, net.library, Settings(device=torch.device("cuda", 0)))
    indices = range(config.num_compute_capabilities)
    assert [config.get_compute_capability(index).name for index in indices] == targets
    assert net.builder.build_serialized_network(net.definition, config) is not None


@pytest.mark.parametrize(("capability", "count"), [((7, 0), 1), ((7, 5), 0)])
def test_doctor_names_a_gpu_that_is_too_old(capability, count):
    machine = doctor.Machine("2.13.0", "13.0", [("GPU", capability)], ["GPU"], "TensorRT-RTX 1.6.1")
    assert ["7.5" in problem for problem in doctor.problems(machine)] == [True] * count

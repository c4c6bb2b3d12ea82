"""Mistakes, limits and interruptions. Bad arguments are in test_compile.py and test_settings.py."""

import gc
import os
import signal
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import refcompiler
from refcompiler import RefCompilerError, RefCompilerWarning
from refcompiler.conversion import builder, library
from refcompiler.options import limits
from refcompiler.runtime.simulator.interpreter import Simulator

from ..models import assert_close_at_tf32, build, conv_net

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}  # CUDA does not survive a fork
X = torch.linspace(-2, 2, 384).view(2, 3, 8, 8)


@pytest.mark.parametrize("frontend", ["module", "exported", "torch_compile"])
@pytest.mark.parametrize(
    ("make", "effect"),
    [(nn.Dropout, "dropout drops values"), (lambda: nn.BatchNorm2d(3), "each batch's statistics")],
)
def test_training_mode_is_told_from_the_ops(make, effect, frontend):
    def run(model):
        source = torch.export.export(model, (X,)).module() if frontend == "exported" else model
        ir = frontend if frontend == "torch_compile" else "default"
        return refcompiler.compile(source, ir, [X])(X)

    model = nn.Sequential(make(), nn.ReLU())
    with pytest.warns(RefCompilerWarning, match=f"training mode.*{effect}"):
        run(model.train())
    assert_close_at_tf32(run(model.eval()), model(X))  # a warning would be an error


@pytest.mark.parametrize("ir", ["default", "torch_compile"])
def test_an_input_that_needs_a_gradient_warns_once(ir):
    compiled = refcompiler.compile(conv_net().requires_grad_(False), ir, [X], min_block_size=1)
    compiled(X.clone().requires_grad_())  # under no_grad, none is expected
    with torch.enable_grad():
        compiled(X)
        with pytest.warns(RefCompilerWarning, match="requires a gradient.*outputs are detached"):
            assert not compiled(X.clone().requires_grad_()).requires_grad
        compiled(X.clone().requires_grad_())


@pytest.mark.parametrize("ir", ["default", "torch_compile"])
def test_weights_that_need_gradients_warn_once(ir):
    compiled = refcompiler.compile(nn.Linear(8, 2), ir, [X], min_block_size=1)
    with torch.enable_grad():
        with pytest.warns(RefCompilerWarning, match="weight .* requires a gradient"):
            compiled(X)
        compiled(X)


def test_too_many_nodes(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 5)
    with pytest.raises(RefCompilerError, match=r"count of nodes is \d+, and the limit is 5"):
        build(conv_net(), X)


def test_tracing_stops_at_the_limit_on_nodes(monkeypatch):
    steps = iter(range(200))

    def runaway(x):
        for _ in steps:
            x = x.sin()
        return x

    monkeypatch.setattr(limits, "MAX_NODES", 20)
    with pytest.raises(RefCompilerError, match="count of nodes is 21, and the limit is 20"):
        build(runaway, X)
    assert next(steps) < 25


def test_nesting_past_the_limit():
    nest, endless = X, []
    endless += [endless, endless]
    for _ in range(limits.MAX_NESTING - 1):
        nest = [nest]
    first = lambda given: given * 2 if torch.is_tensor(given) else first(given[0])  # noqa: E731
    assert torch.equal(build(first, nest)(nest), X * 2)
    for given in ([nest], endless):
        with pytest.raises(RefCompilerError, match="nested more than 64 deep"):
            build(first, given)


def test_missing_tensorrt_says_what_to_install(monkeypatch):
    monkeypatch.setattr(library, "_load", mock.Mock(side_effect=ImportError("no such module")))
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    with pytest.raises(RefCompilerError, match=r"not available.*pip install 'tensorrt-rtx"):
        build(conv_net(), X)


def test_a_lack_of_memory_changes_no_input(monkeypatch):
    x = torch.ones(2)
    compiled = build(lambda x: x.add_(1) * 2, x)
    with monkeypatch.context() as patch:
        patch.setattr(Simulator, "__call__", mock.Mock(side_effect=torch.OutOfMemoryError("4 GiB")))
        with pytest.raises(RefCompilerError, match="out of memory while running the module: 4 GiB"):
            compiled(x)
    assert (compiled(x).tolist(), x.tolist()) == ([4, 4], [2, 2])


def test_tensorrts_lack_of_memory_is_no_reason_to_fall_back(monkeypatch):
    def build_nothing(translation, stop):
        loaded = translation.net.library
        loaded._logger.log(loaded.trt.ILogger.Severity.ERROR, "Error Code 2: OutOfMemory")
        raise loaded.failure("build the network")

    monkeypatch.setattr(builder, "build", build_nothing)
    with pytest.raises(RefCompilerError, match=r"the GPU ran out of memory.*could not build"):
        build(conv_net(), X, pass_through_build_failures=False)


@pytest.mark.skipif(sys.platform == "win32", reason="needs pthread_kill")
def test_ctrl_c_stops_a_build(monkeypatch):
    real, heard, ended, outcome = builder.build, threading.Event(), threading.Event(), []

    def interrupted(translation, stop):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        try:
            outcome.append(heard.wait(60))  # the caller is back while the build still runs
            return real(translation, stop)
        except RefCompilerError as error:
            outcome.append(str(error))
        finally:
            ended.set()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(builder, "build", interrupted)
            build(conv_net(), X)
    finally:
        signal.signal(signal.SIGINT, previous)
    heard.set()
    assert ended.wait(60)
    assert outcome[0]
    assert "could not build" in outcome[1]
    assert build(torch.neg, X)(X).equal(-X)


def test_a_large_engine_goes_through_a_file(monkeypatch, tmp_path):
    monkeypatch.setattr(builder, "_MAX_IN_MEMORY", 0)
    model = conv_net()
    compiled = build(model, X)
    assert type(compiled._run_on_acc_0.engine.serialize()).__name__ == "mmap"
    refcompiler.save(compiled, tmp_path / "model")
    assert_close_at_tf32(refcompiler.load(tmp_path / "model", device="cpu")(X), model(X))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_process_can_build():
    script = """
import os, signal, torch, refcompiler
build = lambda: refcompiler.compile(torch.nn.ReLU(), inputs=[torch.ones(2)], min_block_size=1)
build()
if os.fork():
    raise SystemExit(os.wait()[1] != 0)
signal.alarm(120)
os._exit(build()(-torch.ones(2)).tolist() != [0, 0])
"""
    subprocess.run([sys.executable, "-c", script], check=True, env={**os.environ, **NO_GPU})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"torch_executed_ops": ["aten.linear"]},
        {"torch_executed_ops": ["aten.linear"], "use_fast_partitioner": False},
        {"enable_autocast": True},
    ],
)
def test_a_compiled_module_does_not_keep_the_models_weights(options):
    model = nn.Sequential(conv_net(), nn.Linear(6, 6), nn.LayerNorm(6), nn.Conv2d(4, 4, 1))
    weights = [StorageWeakRef(x.untyped_storage()) for x in model.parameters()]
    compiled, expected = build(model, X, **options), model(X)
    del model
    gc.collect()
    assert [weight.expired() for weight in weights] == [True] * len(weights)
    torch.testing.assert_close(compiled(X).float(), expected, rtol=0.05, atol=0.05)

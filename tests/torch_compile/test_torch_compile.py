"""The `torch.compile` front door. conformance/ checks its results; these check its economy."""

import gc
import importlib.util
import pkgutil
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import refcompiler
from refcompiler import RefCompilerError, RefCompilerWarning, torch_compat
from refcompiler.torch_compile import backend
from refcompiler.tuning import search

from ..models import Function, accelerated_ops, assert_close_at_tf32, conv_net

X = torch.linspace(-2, 2, 384).view(2, 3, 8, 8)


@pytest.fixture
def built(monkeypatch):
    """A weak reference to each module that gets compiled."""
    modules, compile_program = [], search.compile_program

    def spy(*arguments):
        module = compile_program(*arguments)
        modules.append(weakref.ref(module))
        return module

    monkeypatch.setattr(search, "compile_program", spy)
    return modules


def lazily(model, **options):
    options = {"min_block_size": 1, "pass_through_build_failures": True, **options}
    return refcompiler.compile(model, "torch_compile", **options)


def python(script, folder):
    run = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout.strip()


def test_import_registers_names_and_loads_no_tensorrt(tmp_path):
    script = (
        "names = [n for n in torch.compiler.list_backends() if 'tensorrt' in n or 'refc' in n]\n"
        "loaded = [name for name in sys.modules if name.startswith(('tensorrt', 'pytest'))]\n"
        "print(sorted(set(names) - {'refcompiler_iree'}), loaded, torch.cuda.is_initialized())"
    )
    hidden = "import sys; sys.modules['torch_tensorrt'] = None\n"  # as if it were not installed
    names = ["refcompiler", "tensorrt", "torch_tensorrt"]
    assert python(f"{hidden}import torch, refcompiler\n{script}", tmp_path) == f"{names} [] False"


@pytest.mark.parametrize("is_installed", [False, True])
def test_torch_tensorrts_names_are_left_to_it_if_it_is_installed(is_installed, monkeypatch):
    registered = {}
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: is_installed or None)
    monkeypatch.setattr(
        torch_compat, "register_backend", lambda x, name: registered.update({name: x})
    )
    backend.register()
    registered.pop("refcompiler", None)  # which an entry point may have taken
    names = [] if is_installed else ["tensorrt", "torch_tensorrt"]
    assert registered == dict.fromkeys(names, backend.backend)


@pytest.mark.parametrize("name", ["refcompiler", "tensorrt", "torch_tensorrt"])
def test_each_name_takes_options(name, built):
    if name != "refcompiler" and importlib.util.find_spec("torch_tensorrt"):
        pytest.skip("the name belongs to Torch-TensorRT, which is installed")
    compiled = torch.compile(lambda x: x.sin() + 1, backend=name, options={"min_block_size": 2})
    torch.testing.assert_close(compiled(X), X.sin() + 1)
    assert list(built[0]().summary.segments) == ["_run_on_acc_0"]


def test_the_entry_point_of_an_older_editable_install_resolves():
    assert pkgutil.resolve_name("refcompiler.backend:backend") is backend.backend


def test_each_instance_is_built_once_and_freed_with_its_weights(built):
    models = [conv_net() for _ in range(12)]  # more than Dynamo's limit on recompilations
    for model in models * 2:
        assert_close_at_tf32(lazily(model)(X), model(X))
    assert len(built) == 12
    del models[1:], model
    gc.collect()
    assert [module() is not None for module in built] == [True] + [False] * 11


def test_weights_that_keep_changing_stop_being_frozen(built):
    model = conv_net()
    compiled = lazily(model)
    with pytest.warns(RefCompilerWarning, match="keep changing.*bias"):
        for _ in range(10):
            model[0].bias.add_(1)
            torch.testing.assert_close(compiled(X), model(X), rtol=3e-3, atol=3e-3)
    assert len(built) == 4


def test_unfrozen_weights_need_one_engine_for_all_instances(built):
    for model in (conv_net(), conv_net()):
        assert_close_at_tf32(lazily(model, freeze_weights=False)(X), model(X))
    assert len(built) == 1


def test_a_dynamic_engine_serves_nearby_sizes_and_is_joined_by_another_for_far_ones(built):
    compiled, counts = lazily(Function(lambda x: x.softmax(0))), []
    for size in (4, 5, 2, 16, 100, 7, 200):
        x = torch.randn(size)
        torch.testing.assert_close(compiled(x), x.softmax(0))
        counts.append(len(built))
    assert counts == [1, 2, 2, 2, 3, 3, 3]


def test_a_float_that_keeps_changing_stops_being_frozen(built):
    compiled = lazily(lambda x, scale: x.sin() * scale)
    for step in range(20):
        torch.testing.assert_close(compiled(X, step + 0.5), X.sin() * (step + 0.5))
    assert len(built) <= 10


def test_the_callers_autocast_is_compiled_in():
    model = nn.Linear(8, 2)
    compiled = lazily(model)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(compiled(X), model(X), rtol=2e-2, atol=2e-2)
    assert_close_at_tf32(compiled(X), model(X))


class Broken(nn.Module):
    def forward(self, x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()


def test_an_excluded_module_stays_excluded_across_a_graph_break():
    compiled = lazily(nn.Sequential(Broken(), nn.Tanh()), torch_executed_modules=[Broken])
    torch.testing.assert_close(compiled(X), X.sin().cos().tanh())
    assert set(accelerated_ops(compiled)) <= {"aten.tanh.default"}


def test_explain_covers_every_graph_that_ran():
    compiled = lazily(Broken())
    assert "No graph has run yet" in refcompiler.explain(compiled)
    compiled(X)
    assert "Graph 2 of 2" in refcompiler.explain(compiled)
    assert accelerated_ops(compiled) == ["aten.sin.default", "aten.cos.default"]


def test_require_full_compilation_raises_our_own_error():
    with pytest.raises(RefCompilerError, match="float64"):
        lazily(Broken(), require_full_compilation=True)(X.double())


def test_grad_modes_inside_a_graph():
    def model(x):
        with torch.inference_mode():
            y = x.sin()
        torch.set_grad_enabled(False)
        return y + x

    compiled = lazily(model)
    for _ in range(2):
        with torch.enable_grad():
            result = compiled(X)
            assert not torch.is_grad_enabled()
        torch.testing.assert_close(result, X.sin() + X)

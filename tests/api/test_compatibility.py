"""Torch-TensorRT's names, used as its examples use them."""

import copy
import logging
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn

import refcompiler as torch_tensorrt
from refcompiler import MutableTorchTensorRTModule, RefCompilerError, RefCompilerWarning, runtime
from refcompiler.conversion import builder
from refcompiler.dynamo import refit_module_weights
from refcompiler.runtime import controls, cuda_graphs

from ..models import DEVICE, assert_close_at_tf32, build, needs_gpu


class Scaled(nn.Linear):
    scale = 2

    def forward(self, x):
        return super().forward(x) * self.scale


def rows(count=3):
    return torch.randn(count, 8, device=DEVICE)


def scaled(width=8):
    return Scaled(8, width).to(DEVICE).eval()


def test_importing_loads_no_tensorrt():
    code = "import sys, refcompiler; sys.exit(any(x.startswith('tensorrt') for x in sys.modules))"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_devices_and_dtypes_are_what_pytorch_takes():
    device = torch_tensorrt.Device("GPU:1")
    assert (torch.device(device), device.gpu_id) == (torch.device("cuda", 1), 1)
    assert copy.deepcopy(device) == torch_tensorrt.Device(gpu_id=1)
    half = build(scaled(), rows(), enabled_precisions={torch_tensorrt.dtype.f16})
    assert half.settings.enabled_precisions == (torch.half,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torch_tensorrt.Device("dla:0"), "no DLA"),
        (lambda: torch_tensorrt.Device("tpu"), "is a GPU"),
        (lambda: torch_tensorrt.dynamo.conversion.plugins.custom_op("a::b"), "runs no plugins"),
        (lambda: runtime.weight_streaming(build(scaled(), rows())), "enable_weight_streaming"),
        (lambda: MutableTorchTensorRTModule(torch.sin), "expected an nn.Module"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(RefCompilerError, match=message):
        call()


def test_logging_shows_steps_or_hides_warnings(caplog):
    with torch_tensorrt.logging.errors():  # the warning would otherwise be an error here
        build(torch.sin, rows(), sparse_weights=True)
        assert not [x for x in caplog.records if x.name.startswith("refcompiler")]
        with torch_tensorrt.logging.info(), pytest.raises(RefCompilerWarning):
            build(torch.sin, rows(), sparse_weights=True)
    with torch_tensorrt.logging.info():
        build(torch.sin, rows())
    assert "building engine 1 of 1" in caplog.text
    assert logging.getLogger("refcompiler").level == logging.NOTSET


def test_refit_module_weights_makes_a_copy_unless_in_place():
    old, new, x = scaled(), scaled(), rows()
    compiled, program = build(old, x), torch.export.export(new, (x,))
    assert_close_at_tf32(refit_module_weights(compiled, program, [x], None, True)(x), new(x))
    assert_close_at_tf32(compiled(x), old(x))
    assert refit_module_weights(compiled, program, in_place=True) is compiled
    assert_close_at_tf32(compiled(x), new(x))
    idle = mock.patch("refcompiler.api.refitting.refit", lambda module, _: module)
    with idle, pytest.warns(RefCompilerWarning, match="differs from the model"):
        refit_module_weights(compiled, old, [x], None, True)


def test_a_mutable_module_follows_its_model(tmp_path):
    model, x = nn.Sequential(scaled()), rows()
    mutable = MutableTorchTensorRTModule(model, immutable_weights=False, min_block_size=1).eval()
    assert isinstance(mutable, nn.Sequential)
    for change in [
        lambda: None,
        lambda: mutable.load_state_dict(nn.Sequential(scaled()).state_dict()),
        lambda: setattr(mutable[0], "scale", 5),
        lambda: mutable.append(nn.Tanh()),
    ]:
        change()
        assert_close_at_tf32(mutable(x), model(x))
    assert "aten.tanh" in torch_tensorrt.explain(mutable)
    MutableTorchTensorRTModule.save(mutable, tmp_path / "saved")
    loaded = MutableTorchTensorRTModule.load(tmp_path / "saved")
    assert_close_at_tf32(loaded(x), model(x))
    assert controls.segments_run_by(loaded)


def test_a_mutable_module_builds_once_for_an_expected_range():
    mutable = MutableTorchTensorRTModule(model := scaled(), min_block_size=1)
    mutable.set_expected_dynamic_shape_range((), {"x": {0: torch.export.Dim("n", max=40)}})
    for count, engines in [(2, 1), (40, 1), (1, 2), (41, 3)]:
        assert_close_at_tf32(mutable(x=(x := rows(count))), model(x))
        assert len(controls.segments_run_by(mutable)) == engines


def test_the_mode_keeps_a_cache_from_capturing(monkeypatch):
    for name in ("streams", "torch_compat", "_Capture", "torch.cuda"):
        monkeypatch.setattr(f"{cuda_graphs.__name__}.{name}", mock.MagicMock())
    cuda_graphs.torch_compat.is_capturing.return_value = False
    cache = cuda_graphs.CudaGraphCache(abs, None)
    with controls.cudagraphs_mode(False):
        assert [cache(-1), cache(-1), cache.captures] == [1, 1, {}]
        with runtime.enable_cudagraphs(cache) as same:
            same(-1), same(-1)
        assert (len(cache.captures), runtime.get_cudagraphs_mode()) == (1, False)


@needs_gpu
def test_enable_cudagraphs_overrides_the_option():
    model, x = scaled(), rows()
    compiled = build(
        model,
        torch_tensorrt.Input(min_shape=(1, 8), opt_shape=(3, 8), max_shape=(4, 8)),
        use_cuda_graphs=False,
        device=torch_tensorrt.Device("cuda:0"),
    )
    with runtime.enable_cudagraphs(compiled) as module:
        assert_close_at_tf32([module(x) for _ in range(3)], [model(x)] * 3)
        assert module.runner.cuda_graphs.captures
    assert not hasattr(compiled.runner, "cuda_graphs")


def test_weights_are_streamed_at_any_budget(tmp_path):
    model, x = nn.Sequential(scaled(1024), nn.ReLU(), nn.Linear(1024, 1024)).to(DEVICE), rows()
    with mock.patch.object(builder, "_configure", wraps=builder._configure) as spy:
        compiled = build(model, x, enable_weight_streaming=True)
    config, library, _ = spy.call_args.args
    assert config.get_flag(library.trt.BuilderFlag.WEIGHT_STREAMING)
    torch_tensorrt.save(compiled, tmp_path / "saved")
    for module in [compiled, torch_tensorrt.load(tmp_path / "saved")][: 1 + (DEVICE == "cuda")]:
        with runtime.weight_streaming(module) as streaming:
            total = streaming.total_device_budget
            assert (total > 0) == (DEVICE == "cuda")
            for budget in (0, total // 2, total):
                streaming.device_budget = budget
                assert streaming.device_budget == budget
                assert_close_at_tf32([module(x) for _ in range(3)], [model(x)] * 3)

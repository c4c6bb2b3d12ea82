import dataclasses
from pathlib import Path

import pytest
import torch

import refcompiler
from refcompiler import RefCompilerError, RefCompilerWarning
from refcompiler.conversion import builder
from refcompiler.options.settings import Settings

from ..models import build

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("given", "nearest"),
    [("min_blok_size", "min_block_size"), ("torch_executed_op", "torch_executed_ops")],
)
def test_an_unknown_option_names_the_nearest(given, nearest):
    with pytest.raises(
        RefCompilerError, match=f"unknown option '{given}'; did you mean '{nearest}'"
    ):
        Settings.from_options({given: 1})


@pytest.mark.parametrize("ir", ["dynamo", "torch_compile"])
def test_options_are_checked_before_anything_is_traced(ir):
    with pytest.raises(RefCompilerError, match="did you mean 'debug'"):
        refcompiler.compile(torch.nn.ReLU(), ir, debgu=True)


def test_an_option_that_only_torch_tensorrt_has_warns():
    with pytest.warns(RefCompilerWarning, match="sparse_weights; it has no effect") as caught:
        assert Settings.from_options({"sparse_weights": True}) == Settings()
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("name", "value", "hint"),
    [
        ("min_block_size", -1, "0 or more"),
        ("min_block_size", "3", "an integer"),
        ("optimization_level", 6, "from 0 to 5"),
        ("workspace_size", 1.5, "an integer"),
        ("dryrun", "yes", "True or False"),
        ("use_python_runtime", "no", "True or False"),
        ("device", "gpu", "a device such as"),
        ("device", "cuda:99", "CUDA devices"),
        ("device", "meta", "a CUDA device or the CPU"),
        ("torch_executed_ops", ["torch.ops.aten.nope.default"], "is not an operator"),
        ("torch_executed_ops", ["aten.add.Nope"], "is not an operator"),
        ("torch_executed_ops", [torch.add], "is not an operator"),
        ("torch_executed_modules", [3], "module classes"),
    ],
)
def test_a_bad_value_names_its_option(name, value, hint):
    with pytest.raises(RefCompilerError, match=f"for {name}: .*{hint}"):
        Settings.from_options({name: value})


@pytest.mark.parametrize(
    "given",
    ["torch.ops.aten.add.Tensor", ["aten.add.Tensor"], {"aten::add.Tensor"}, aten.add.Tensor],
)
def test_spellings_of_an_op(given):
    assert Settings.from_options({"torch_executed_ops": given}).torch_executed_ops == {
        aten.add.Tensor
    }


def test_an_op_without_an_overload_means_all_of_them():
    ops = Settings.from_options({"torch_executed_ops": aten.add}).torch_executed_ops
    assert {aten.add.Tensor, aten.add.Scalar} <= ops


def test_older_spellings_and_none():
    options = {
        "truncate_long_and_double": True,
        "use_python_runtime": False,
        "workspace_size": None,
    }
    assert Settings.from_options(options) == Settings(truncate_double=True)


def test_builder_options_reach_tensorrt(monkeypatch):
    seen, configure = {}, builder._configure

    def spy(config, library, settings):
        configure(config, library, settings)
        seen["level"], seen["streams"] = config.builder_optimization_level, config.max_aux_streams
        seen["workspace"] = config.get_memory_pool_limit(library.trt.MemoryPoolType.WORKSPACE)

    monkeypatch.setattr(builder, "_configure", spy)
    build(torch.sin, torch.ones(2), optimization_level=1, max_aux_streams=2, workspace_size=1 << 22)
    assert seen == {"level": 1, "streams": 2, "workspace": 1 << 22}


@pytest.mark.parametrize("option", ["version_compatible", "hardware_compatible"])
def test_an_option_that_the_library_lacks_warns_and_still_builds(option):
    with pytest.warns(RefCompilerWarning, match=f"{option} has no effect: TensorRT-RTX"):
        compiled = build(torch.neg, torch.ones(2), **{option: True})
    assert list(compiled.summary.segments) == ["_run_on_acc_0"]


def test_every_option_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "options.md").read_text(encoding="utf-8")
    assert [f.name for f in dataclasses.fields(Settings) if f"`{f.name}`" not in page] == []

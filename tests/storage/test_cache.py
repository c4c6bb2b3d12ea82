"""The engine cache."""

import copy
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn

import refcompiler
from refcompiler import RefCompilerWarning
from refcompiler.conversion import builder, library
from refcompiler.support import registry

from ..models import DEVICE, assert_close_at_tf32, build, ranged

X = torch.linspace(-2, 2, 8, device=DEVICE).view(2, 4)
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs owners and modes")


@pytest.fixture
def builds(monkeypatch):
    spy = mock.Mock(wraps=builder.build)
    monkeypatch.setattr(builder, "build", spy)
    return spy


@pytest.fixture
def options(tmp_path):
    return {"cache_built_engines": True, "reuse_cached_engines": True, "engine_cache_dir": tmp_path}


@pytest.fixture
def entries(tmp_path):
    return lambda: sorted(tmp_path.glob("*/*"))


def network(slope=0.1, seed=0, activation=nn.LeakyReLU):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), activation(slope)).to(DEVICE)


def test_an_equal_model_builds_nothing_through_either_door(builds, options):
    for ir in ("default", "default", "torch_compile", "torch_compile"):
        torch._dynamo.reset()
        compiled = refcompiler.compile(network(), ir, [X], min_block_size=1, **options)
        assert_close_at_tf32(compiled(X), network()(X))
    assert builds.call_count == 1


OTHERS = {
    "structure": lambda: (network(activation=nn.ELU), X, {}),
    "literal": lambda: (network(0.2), X, {}),
    "weights": lambda: (network(seed=1), X, {}),
    "shape": lambda: (network(), X[:1], {}),
    "dtype": lambda: (network().half(), X.half(), {}),
    "setting": lambda: (network(), X, {"optimization_level": 1}),
}


@pytest.mark.parametrize("name", OTHERS)
def test_any_difference_misses(builds, options, name):
    build(network(), X, **options)
    model, x, more = OTHERS[name]()
    assert_close_at_tf32(build(model, x, **options, **more)(x), model(x))
    assert builds.call_count == 2


def test_ranges_and_versions_are_in_the_key(builds, options, monkeypatch):
    for high in (4, 4, 8):
        build(network(), ranged(1, 2, high, 4), **options)
    monkeypatch.setattr(library.load(DEVICE == "cuda"), "name", "TensorRT 99")
    build(network(), ranged(1, 2, 8, 4), **options)
    assert builds.call_count == 3


def test_each_switch_does_only_its_half(builds, options, entries):
    build(network(), X, **{**options, "cache_built_engines": False})
    assert entries() == []
    for _ in range(2):
        build(network(), X, **{**options, "reuse_cached_engines": False})
    assert (builds.call_count, len(entries())) == (3, 1)
    with pytest.warns(RefCompilerWarning, match="no effect: engine_cache_dir"):
        build(network(), X, engine_cache_dir=options["engine_cache_dir"])


@pytest.mark.parametrize("damage", ["cut", "altered", "swapped"])
def test_a_corrupt_entry_is_rebuilt_and_replaced(builds, options, entries, damage):
    build(network(seed=1), X, **options)
    [other] = entries()
    build(network(), X, **options)
    [entry] = set(entries()) - {other}
    content = entry.read_bytes()
    altered = content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]
    entry.write_bytes(
        {"cut": content[:99], "altered": altered, "swapped": other.read_bytes()}[damage]
    )
    with pytest.warns(RefCompilerWarning, match="a cached engine is built again"):
        build(network(), X, **options)
    assert_close_at_tf32(build(network(), X, **options)(X), network()(X))
    assert builds.call_count == 3


def test_the_least_recently_used_goes_and_other_files_stay(builds, options, entries, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    build(network(), X, **options)
    options["engine_cache_size"] = entries()[0].stat().st_size * 5 // 2
    for seed in (1, 0, 2, 0):
        build(network(seed=seed), X, **options)
    assert (builds.call_count, len(entries())) == (3, 2)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.warns(RefCompilerWarning, match="not cached: engine_cache_size is 10"):
        build(network(seed=3), X, **{**options, "engine_cache_size": 10})


@posix_only
def test_it_is_private_to_the_user(builds, options, entries):
    build(network(), X, **options)
    [entry] = entries()
    assert [oct(path.stat().st_mode)[-3:] for path in (entry.parent, entry)] == ["700", "600"]
    entry.parent.chmod(0o777)
    with pytest.warns(RefCompilerWarning, match="other users can reach into it"):
        build(network(), X, **options)
    assert builds.call_count == 2


def test_a_folder_that_cannot_be_made_only_warns(options, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(RefCompilerWarning, match="the engine cache is not used"):
        compiled = build(network(), X, **{**options, "engine_cache_dir": tmp_path / "file"})
    assert_close_at_tf32(compiled(X), network()(X))


def test_a_users_converter_is_never_served_from_the_cache(options, monkeypatch):
    monkeypatch.setattr(registry, "CONVERTERS", copy.copy(registry.CONVERTERS))
    build(torch.neg, X, **options)
    refcompiler.converter("aten.neg")(lambda net, x: x * 2)
    with pytest.warns(RefCompilerWarning, match="your converter for aten.neg.default"):
        assert torch.equal(build(torch.neg, X, **options)(X), X * 2)


def test_processes_that_share_it_and_evict_each_other(tmp_path, builds, options):
    script = f"""
import sys, warnings, torch, refcompiler
warnings.filterwarnings("error", ".*cache")
x = torch.ones(2, device={DEVICE!r})
for step in range(12):
    compiled = refcompiler.compile(
        torch.nn.Hardtanh(step % 4 + 2, 9), inputs=[x], min_block_size=1, engine_cache_size=500_000,
        cache_built_engines=True, reuse_cached_engines=True, engine_cache_dir=sys.argv[1],
    )
    assert compiled(x).tolist() == [step % 4 + 2] * 2
"""
    runs = [subprocess.Popen([sys.executable, "-c", script, tmp_path]) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    build(nn.Hardtanh(5, 9), torch.ones(2, device=DEVICE), **options)
    assert builds.call_count == 0

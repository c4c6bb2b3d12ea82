"""Latency of a compiled model beside eager's. Each is checked before it is timed."""

import functools

import pytest
import torch

from refcompiler.testing import runner, zoo
from refcompiler.testing.adapters import Request
from refcompiler.testing.cases import Case, Net, Random
from refcompiler.testing.oracle import record
from refcompiler.testing.target import target_of

SMALL = {"width": 64, "heads": 2, "depth": 2}

# Each model at full size, for the GPU, and small, for the CPU.
MODELS = {
    "resnet": (zoo.ResNet, functools.partial(zoo.ResNet, (1, 1), 8)),
    "mobilenet": (zoo.MobileNet, functools.partial(zoo.MobileNet, [(3, 32, 16, True, True, 2)])),
    "vit": (zoo.ViT, functools.partial(zoo.ViT, 64, **SMALL)),
    "bert": (zoo.Bert, functools.partial(zoo.Bert, 1000, **SMALL)),
    "gpt2": (zoo.GPT2, functools.partial(zoo.GPT2, 1000, **SMALL)),
}


def workload(name, device):
    on_gpu = device.type == "cuda"
    dtype, side = (torch.float16, 224) if on_gpu else (torch.float32, 64)
    if name in ("bert", "gpt2"):
        inputs = Random(1, 128, dtype=torch.int64, within=(1, 1000))
    else:
        inputs = Random(1, 3, side, side, dtype=dtype)
    size = "full" if on_gpu else "small"
    return Case(f"{name}-{size}", Net(MODELS[name][not on_gpu], dtype), [inputs])


def pytest_generate_tests(metafunc):
    # The id names what ran, so that a comparison never pairs a simulator with an engine.
    target = target_of(metafunc.config)
    compiled = f"{target.adapter.name}-on-{target.executor}"
    names = [f"{name}-{target.device.type}" for name in ("pytorch", compiled)]
    metafunc.parametrize("compiled", [False, True], ids=names)


@pytest.mark.parametrize("model", MODELS)
def test_latency(benchmark, pytestconfig, model, compiled):
    target = target_of(pytestconfig)
    adapter, device = target.adapter, target.device
    case = workload(model, device)
    function, (args, kwargs) = case.build(device), case.calls(device)[0]
    benchmark.group = case.id
    benchmark.extra_info.update(
        target.environment, executor=target.executor if compiled else "pytorch"
    )

    def call():
        function(*args, **kwargs)
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    with runner.fresh_dynamo(), torch.no_grad():
        if compiled:
            function = adapter.compile(Request(adapter.doors[0], function, args, kwargs)).run
            oracle = runner.oracle_for(case, adapter, device)
            for index, each in enumerate(case.calls(device)):
                oracle.check(index, record(function, each)[0])
        benchmark.pedantic(call, warmup_rounds=5, rounds=100 if device.type == "cuda" else 20)

"""Measures memory in long use, and what the engine cache saves: `python -m tools.footprint NAME`.

It needs Linux and a GPU. docs/limits.md has the figures.
"""

import gc
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import refcompiler
from refcompiler.testing import zoo

MIB = 2**20


def host(field="VmRSS"):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def in_use():
    """This process's bytes on the host, and on the GPU as the driver counts them."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = dict(re.findall(r"(\d+), (\d+)", subprocess.check_output(query, text=True)))
    free, total = torch.cuda.mem_get_info()  # in a container, the listing may lack the process
    return host(), int(rows[str(os.getpid())]) * MIB if str(os.getpid()) in rows else total - free


def growth(step, count, what):
    """Over `count` steps, after a tenth as many to warm up."""
    marks = []
    for steps in (count // 10, count // 2, count // 2):
        for _ in range(steps):
            step()
        marks.append(in_use())
    for name, (start, middle, end) in zip(("host", "GPU"), zip(*marks, strict=True), strict=True):
        halves = f"{(middle - start) / MIB:+.1f} and {(end - middle) / MIB:+.1f} MiB"
        print(f"{count:,} {what}: {name} memory {halves} in the two halves")


def small_model():
    """Two engines with a PyTorch op between them, called until it has a CUDA graph."""
    model = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024)).half().cuda()
    x = torch.randn(8, 1024, device="cuda").half()
    options = {"min_block_size": 1, "torch_executed_ops": ["aten.relu"]}
    compiled = refcompiler.compile(model, inputs=[x], **options)
    for _ in range(3):
        compiled(x)
    return lambda: compiled(x)


def calls():
    growth(small_model(), 100_000, "calls")


def cycles():
    growth(small_model, 200, "compile-and-drop cycles")


def large():
    small_model()  # so that TensorRT itself is loaded
    with torch.device("cuda"):
        model = zoo.Bert(width=2048, heads=16, depth=19).half().eval()
        tokens = torch.randint(1, 999, (1, 128))
    weights, before = sum(x.nbytes for x in model.parameters()), in_use()[0]
    Path("/proc/self/clear_refs").write_text("5")  # Linux forgets the peak so far
    compiled = refcompiler.compile(model, inputs=[tokens], require_full_compilation=True)
    actual, peak, after = compiled(tokens)[0], host("VmHWM"), in_use()[0]
    expected = model(tokens)[0].float()
    error = (actual - expected).norm() / expected.norm()
    print(f"{weights / 2e9:.2f} billion parameters, relative error {error:.1e}")
    for when, size in {"before": before, "at the peak": peak, "after": after}.items():
        print(f"host memory {when}: {size / MIB:,.0f} MiB, {size / weights:.2f} times the weights")


def cache():
    with tempfile.TemporaryDirectory() as folder:
        for source in ("module", "exported"):
            command = [sys.executable, "-m", "tools.footprint", "compile_once", source]
            cold, warm = (
                float(subprocess.check_output([*command, f"{folder}/{source}"])) for _ in range(2)
            )
            print(f"ResNet-50, {source}: {cold:.2f} s, then {warm:.2f} s ({warm / cold:.2f})")


def compile_once(source, folder):
    torch.manual_seed(0)
    model, x = zoo.ResNet().half().cuda().eval(), torch.randn(1, 3, 224, 224).half().cuda()
    model = torch.export.export(model, (x,)) if source == "exported" else model
    options = {"cache_built_engines": True, "reuse_cached_engines": True}
    started = time.perf_counter()
    refcompiler.compile(model, inputs=[x], engine_cache_dir=folder, **options)(x)
    torch.cuda.synchronize()
    print(time.perf_counter() - started)


if __name__ == "__main__":
    measures = {each.__name__: each for each in (calls, cycles, large, cache, compile_once)}
    if len(sys.argv) < 2 or sys.argv[1] not in measures:
        sys.exit("Give one of: calls, cycles, large, cache")
    with torch.no_grad():
        measures[sys.argv[1]](*sys.argv[2:])

"""`refcompiler doctor`: what is installed, what will run, and how to fix a mismatch."""

import argparse
import dataclasses
import platform
import subprocess
import warnings
from collections.abc import Iterator

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from torch import nn

import refcompiler
from refcompiler.conversion import builder, library
from refcompiler.errors import RefCompilerError, first_line
from refcompiler.runtime.build_pool import SIMULATOR_WARNING

_TORCH = SpecifierSet(">=2.11,<2.15", prereleases=True)


@dataclasses.dataclass(frozen=True)
class Machine:
    torch: str
    cuda: str | None  # the CUDA version that torch was built for
    gpus: list[tuple[str, tuple[int, int]]]  # the GPUs that torch sees, with compute capability
    driver: list[str]  # the GPUs that nvidia-smi lists
    tensorrt: str | None  # the library that will be used
    why_missing: str = ""


def doctor(_: argparse.Namespace) -> int:
    """Show the versions, the GPU and the executor, and try them. Exits with 1 on a problem."""
    machine = examine()
    gpus = [f"{name} (compute capability {high}.{low})" for name, (high, low) in machine.gpus]
    executor = "tensorrt" if gpus else "simulator (it checks results, and is not fast)"
    facts = {
        "refcompiler": refcompiler.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": f"{machine.torch}, {f'for CUDA {machine.cuda}' if machine.cuda else 'CPU only'}",
        "TensorRT": machine.tensorrt or "not installed",
        "GPU": "; ".join(gpus or machine.driver) or "none",
        "executor": executor if machine.tensorrt else "none",
    }
    print(*(f"{name:12} {fact}" for name, fact in facts.items()), sep="\n", flush=True)
    found = list(problems(machine)) or list(_trial())
    verdicts = [f"Problem: {x}" for x in found]
    print(*verdicts or ["A small model compiled, ran and agreed with PyTorch."], sep="\n")
    return int(bool(found))


def examine() -> Machine:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [
        (torch.cuda.get_device_name(i), torch.cuda.get_device_capability(i)) for i in range(count)
    ]
    machine = Machine(str(torch.__version__), torch.version.cuda, gpus, _listed_by_driver(), None)
    try:
        return dataclasses.replace(machine, tensorrt=library.load(bool(gpus)).name)
    except RefCompilerError as error:
        return dataclasses.replace(machine, why_missing=str(error))


def _listed_by_driver() -> list[str]:
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.replace(", ", ", driver ") for line in listing.stdout.splitlines() if line]


def problems(machine: Machine) -> Iterator[str]:
    if Version(machine.torch) not in _TORCH:
        yield f"torch {machine.torch} is not supported. Run: pip install 'torch>=2.11,<2.15'"
    if machine.driver and not machine.cuda:
        yield (
            "there is a GPU, but this torch is built for the CPU only, so segments would run on "
            "the simulator. Install a CUDA build of torch: https://pytorch.org/get-started/locally/"
        )
    elif machine.driver and not machine.gpus:
        yield (
            f"there is a GPU, but torch cannot use it. Check CUDA_VISIBLE_DEVICES, and that the "
            f"driver is new enough for CUDA {machine.cuda}"
        )
    if machine.gpus and all(capability < builder.TURING for _, capability in machine.gpus):
        yield "TensorRT needs a GPU of compute capability 7.5 (Turing) or later"
    if machine.tensorrt is None:
        yield f"{machine.why_missing}. The suites can test other backends without it"
        return
    name, version = machine.tensorrt.split()
    is_hopper = any(capability == (9, 0) for _, capability in machine.gpus)
    if is_hopper and name == "TensorRT-RTX" and Version(version) >= Version("1.7"):
        yield f"{machine.tensorrt} refuses Hopper GPUs. Run: {library.INSTALL}"


def _trial() -> Iterator[str]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.filterwarnings("ignore", SIMULATOR_WARNING)
            model = nn.Sequential(nn.Linear(16, 16), nn.ReLU()).to(device)
            x = torch.randn(4, 16, device=device)
            compiled = refcompiler.compile(model, inputs=[x], require_full_compilation=True)
            if not torch.allclose(compiled(x), model(x), atol=1e-2):
                yield "a small model compiled, but gave wrong results"
    except Exception as error:
        yield f"a small model did not compile and run: {first_line(error)}"

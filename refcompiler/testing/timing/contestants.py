"""Who is timed: eager, the backend under test, and any others beside it."""

import dataclasses
import shlex
from collections.abc import Sequence

from refcompiler.errors import OptionError
from refcompiler.testing.adapters import TORCH_COMPILE
from refcompiler.testing.backend_options import parse_options
from refcompiler.testing.target import Target

REFERENCE, TESTED, PEER = "reference", "tested", "peer"

_PEERS = {
    "cuda": ("inductor mode=reduce-overhead", "torch_tensorrt", "torch_tensorrt cudagraphs=true"),
    "cpu": ("inductor", "iree", "onnxruntime", "openvino"),
}


@dataclasses.dataclass(frozen=True)
class Contestant:
    label: str
    role: str
    backend: str
    options: tuple[str, ...] = ()
    door: str = ""  # by default, the adapter's first


EAGER = Contestant("pytorch", REFERENCE, "eager")


def tested(target: Target) -> Contestant:
    """Its label names the executor, so that a simulator's time never passes for an engine's."""
    name, executor = target.adapter.name, target.executor
    label = _label(name if executor == name else f"{name}-on-{executor}", target.options)
    return Contestant(label, TESTED, target.backend, tuple(target.options))


def line_up(target: Target, with_peers: bool, beside: Sequence[str]) -> list[Contestant]:
    own = tested(target)
    found = [EAGER, own]
    if with_peers and TORCH_COMPILE in target.adapter.doors[1:]:
        label = f"{own.label}+torch.compile"
        found.append(dataclasses.replace(own, label=label, role=PEER, door=TORCH_COMPILE))
    for text in (*(_PEERS[target.device.type] if with_peers else ()), *beside):
        try:
            backend, *options = shlex.split(text)
        except ValueError:
            raise OptionError(f"--bench-beside {text!r}: expected NAME [KEY=VALUE ...]") from None
        parse_options(options)
        # Of the included adapters, only ours can run on something other than its name says.
        simulated = "-on-simulator" * (backend == "refcompiler" and target.device.type == "cpu")
        peer = Contestant(_label(backend + simulated, options), PEER, backend, tuple(options))
        if all((x.backend, x.options) != (backend, peer.options) for x in found):
            found.append(peer)
    return found


def _label(name: str, options: Sequence[str]) -> str:
    return ",".join([name, *sorted(options)])

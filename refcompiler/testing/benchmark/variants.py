"""The variants that are timed: eager, the backend under test, and its peers for comparison."""

import dataclasses
import shlex
from collections.abc import Sequence

from refcompiler.errors import OptionError
from refcompiler.testing.adapters import TORCH_COMPILE
from refcompiler.testing.runner.target import Target

REFERENCE, TESTED, PEER = "reference", "tested", "peer"

_PEERS = {
    "cuda": (
        "inductor freezing=true mode=reduce-overhead",
        *("torch_tensorrt", "torch_tensorrt cudagraphs=true"),
    ),
    "cpu": ("inductor freezing=true", "iree", "onnxruntime", "openvino"),
}
# With freezing, torch 2.11 runs a model that writes to its buffers without CUDA graphs.
_DECODING_PEERS = {"cuda": ("inductor mode=reduce-overhead",)}


@dataclasses.dataclass(frozen=True)
class Variant:
    """A backend with its options and frontend. `role` is REFERENCE, TESTED or PEER."""

    label: str
    role: str
    backend: str
    options: tuple[str, ...] = ()
    frontend: str = ""  # by default, the adapter's first
    is_bare: bool = False  # time the call as one CUDA graph: only a copy, a replay and a clone


EAGER = Variant("pytorch", REFERENCE, "eager")


def tested(target: Target) -> Variant:
    """The variant under test. Its label names the executor, to tell simulator from GPU times."""
    name, executor = target.adapter.name, target.executor
    label = _label(name if executor == name else f"{name}-on-{executor}", target.options)
    return Variant(label, TESTED, target.backend, tuple(target.options))


def selected_variants(
    target: Target, with_peers: bool, beside: Sequence[str], decoding: bool = False
) -> list[Variant]:
    own = tested(target)
    found = [EAGER, own]
    if with_peers and TORCH_COMPILE in target.adapter.doors[1:]:
        label = f"{own.label}+torch.compile"
        found.append(dataclasses.replace(own, label=label, role=PEER, frontend=TORCH_COMPILE))
    if with_peers and target.device.type == "cuda":
        found.append(
            dataclasses.replace(own, label=f"{own.label}+bare-replay", role=PEER, is_bare=True)
        )
    # The default peers are not loaded here: one that is not installed is skipped, not an error.
    tables = (_PEERS, _DECODING_PEERS)[: 1 + decoding] if with_peers else ()
    usual = [text.split() for table in tables for text in table.get(target.device.type, ())]
    peers = [Variant(_label(name, rest), PEER, name, tuple(rest)) for name, *rest in usual]
    for text in beside:
        try:
            backend, *options = shlex.split(text)
        except ValueError:
            raise OptionError(f"--bench-beside {text!r}: expected NAME [KEY=VALUE ...]") from None
        other = Target.choose(backend, str(target.device), options)
        peers.append(dataclasses.replace(tested(other), role=PEER))
    for peer in peers:
        if all(x.label != peer.label for x in found):
            found.append(peer)
    return found


def _label(name: str, options: Sequence[str]) -> str:
    return ",".join([name, *sorted(options)])

"""`profile`: the GPU time of each layer of a module's engines, traced to the model's source."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from refcompiler.conversion import translate
from refcompiler.errors import OptionError, boundary
from refcompiler.export import tracing
from refcompiler.ir import records
from refcompiler.runtime import controls
from refcompiler.runtime.engine import Engine
from refcompiler.runtime.segment import Segment


class Layer(NamedTuple):
    name: str  # TensorRT's
    milliseconds: float  # in one call
    nodes: dict[str, str]  # those fused into it, each with its module and source line if known


@dataclasses.dataclass(frozen=True)
class Profile:
    layers: list[Layer]  # the slowest first
    untimed_ops: int  # those that run in PyTorch

    @property
    def lines(self) -> dict[str, float]:
        """Milliseconds by source line, slowest first. A fused layer's nodes get equal shares."""
        times: dict[str, float] = defaultdict(float)
        for layer in self.layers:
            places = [place or node for node, place in layer.nodes.items()] or ["TensorRT's own"]
            for place in places:
                times[place] += layer.milliseconds / len(places)
        return dict(sorted(times.items(), key=lambda item: -item[1]))

    def __str__(self) -> str:
        total = sum(layer.milliseconds for layer in self.layers)

        def row(time: float, *words: str) -> str:
            return f"{time:9.3f} ms {time / (total or 1):6.1%}  {'  '.join(words)}".rstrip()

        untimed = f"; {self.untimed_ops} op(s) in PyTorch are not timed" if self.untimed_ops else ""
        lines = [f"{total:.3f} ms in {len(self.layers)} layers{untimed}", "By source line:"]
        lines += [row(time, place) for place, time in self.lines.items()]
        lines += ["By layer:"]
        lines += [row(x.milliseconds, x.name[:60], ", ".join(x.nodes)) for x in self.layers]
        return "\n".join(lines)


class _Timed:
    """Stands in for a segment's engine, and has it time its layers on each call."""

    def __init__(self, segment: Segment, engine: Engine, runs: int) -> None:
        self.segment, self.engine, self._runs = segment, engine, runs
        self._times: dict[tuple[str, str], float] = defaultdict(float)

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        for name, metadata, milliseconds in self.engine.time_layers(inputs, self._runs):
            self._times[name, metadata] += milliseconds / self._runs
        return self.engine(inputs)

    def layers(self) -> list[Layer]:
        places, source = self.segment.bindings.places, self.segment.source
        if not places and source:  # the engine came from the cache
            places = translate.places_in(source)
        layers = []
        for (name, metadata), time in self._times.items():
            nodes = translate.nodes_named_in(metadata or name)
            layers.append(Layer(name, time, {node: places.get(node, "") for node in nodes}))
        return layers


@boundary("profiling")
def profile(
    compiled: Any,
    inputs: Any = None,
    *,
    kwarg_inputs: Mapping[str, Any] | None = None,
    runs: int = 10,
) -> Profile:
    """Call a compiled module once, and average each engine's layers over `runs` further runs.

    No other thread may use the module meanwhile.
    """
    if type(runs) is not int or runs < 1:
        raise OptionError(f"runs must be an integer of 1 or more, not {runs!r}")
    args, kwargs = records.restored(tracing.gather_examples(inputs, None, kwarg_inputs) or ((), {}))
    segments = controls.segments_run_by(compiled)
    timers = [_Timed(x, x.engine, runs) for x in segments if isinstance(x.engine, Engine)]
    if not timers:
        cause = "runs on the simulator" if segments else "has none, or compiles on its first call"
        raise OptionError(f"profile times engines on a GPU, and this module {cause}")
    try:
        for timer in timers:
            timer.segment.engine = timer  # type: ignore[assignment]
        with controls.cudagraphs_mode(False), torch.no_grad():
            compiled(*args, **kwargs)
    finally:
        for timer in timers:
            timer.segment.engine = timer.engine
    layers = [layer for timer in timers for layer in timer.layers()]
    ran = {timer.segment for timer in timers if timer.layers()}
    modules = [x for x in controls.compiled_modules(compiled) if not ran.isdisjoint(x.modules())]
    untimed = sum(len(module.summary.fallbacks) for module in modules)
    return Profile(sorted(layers, key=lambda layer: -layer.milliseconds), untimed)

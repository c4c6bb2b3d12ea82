"""Converts a compiled module to and from the JSON manifest of a saved file."""

import dataclasses
from typing import Any

import torch
from torch.fx import GraphModule

from refcompiler.errors import OptionError
from refcompiler.ir import graphs, symbols
from refcompiler.ir.functional import BufferView
from refcompiler.ir.precision_report import PrecisionReport, Row
from refcompiler.ir.signature import CallStructure, InputSpec, Signature
from refcompiler.options import limits
from refcompiler.options.settings import BUILD_OPTIONS, Settings
from refcompiler.partitioning import SupportSummary
from refcompiler.runtime.convention import CallingConvention
from refcompiler.runtime.module import CompiledModule
from refcompiler.storage import blueprint, expressions, nesting, operators, template, values
from refcompiler.storage.container import Blobs
from refcompiler.storage.graph_reader import GraphReader
from refcompiler.storage.graph_writer import GraphWriter
from refcompiler.storage.values import typed

# The options that are saved: those that a rebuild, a call or `refit` reads. Autocast's rules are
# not saved, since the precision report records their outcome.
_OPTIONS = (
    *BUILD_OPTIONS,
    *("enable_autocast", "enabled_precisions", "autocast_low_precision_type"),
    *("autocast_max_output_threshold", "enable_experimental_decompositions", "min_block_size"),
    *("use_fast_partitioner", "require_full_compilation", "placement"),
    *("pass_through_build_failures", "use_cuda_graphs", "share_weights", "approximate_gelu"),
)
# The first release's files lack these.
_LATER_OPTIONS = ("enable_weight_streaming", "share_weights", "approximate_gelu")


@dataclasses.dataclass(frozen=True)
class Parts:
    """A decoded module, whose TensorRT segments are still FX graphs and have no engines yet."""

    convention: CallingConvention
    body: GraphModule
    summary: SupportSummary
    precisions: PrecisionReport | None
    settings: Settings
    missing_classes: list[str]  # of the inputs and outputs; named tuples stand for them


def encode(module: CompiledModule, blobs: Blobs) -> dict[str, Any]:
    convention, settings, precisions = module.convention, module.settings, module.precisions
    assert convention.call is not None
    assert convention.out_spec is not None
    writer = GraphWriter(module.device, blobs)
    return {
        "options": {
            **{name: values.encode(getattr(settings, name)) for name in _OPTIONS},
            "torch_executed_ops": sorted(map(str, settings.torch_executed_ops)),
            "torch_executed_modules": sorted(settings.torch_executed_modules),
        },
        "inputs": [_encode_input(spec, writer) for spec in convention.signature.specs],
        "ranges": _encode_ranges(convention.signature.ranges),
        "profiles": list(map(_encode_ranges, convention.signature.profiles)),
        "guards": list(map(expressions.encode, convention.signature.guards)),
        "argument_names": convention.call.positional_names,
        "defaults": values.encode(convention.call.defaults),
        "arguments": nesting.encode(convention.call.spec),
        "results": nesting.encode(convention.out_spec),
        "state": [writer.tensor(buffer, buffer.device) for buffer in convention.state],
        "buffers": {name: values.encode(list(x)) for name, x in convention.buffers.items()},
        "mutated": convention.mutated,
        "resident": convention.resident,
        "is_capturable": convention.is_capturable,
        "weight_shapes": convention.weight_shapes,
        "blueprint": blueprint.encode(module.body.meta.get(blueprint.KEY)),
        "template": template.encode(module.body.meta.get(template.KEY), writer),
        "body": writer.module(module.body),
        "epilogue": writer.graph(convention.epilogue),
        "summary": dataclasses.asdict(module.summary),
        "precisions": precisions
        and {
            "low": values.encode(precisions.low),
            "rows": [values.encode(list(row)) for row in precisions.rows],
            "notes": precisions.notes,
        },
    }


def _encode_ranges(ranges: symbols.Ranges) -> dict[str, list[int]]:
    return {expressions.encode(symbol): list(bounds) for symbol, bounds in ranges.items()}


def _decode_ranges(record: dict[str, Any]) -> symbols.Ranges:
    return {expressions.symbol(name): _range(*bounds) for name, bounds in record.items()}


def _encode_input(spec: InputSpec, writer: GraphWriter) -> dict[str, Any]:
    return {
        "name": spec.name,
        "dtype": values.encode(spec.dtype),
        "device": spec.device and writer.device(spec.device),
        "sizes": list(map(expressions.encode, spec.sizes)),
        "fixed": values.encode(spec.fixed),
        "strides": list(map(expressions.encode, spec.strides)),
    }


def decode(
    manifest: dict[str, Any], blobs: Blobs, device: torch.device, trusted: operators.Trusted
) -> Parts:
    ranges = _decode_ranges(manifest["ranges"])
    profiles = tuple(map(_decode_ranges, manifest.get("profiles", ())))
    if any(profile.keys() != ranges.keys() for profile in profiles):
        raise ValueError("a profile has other sizes than the inputs")
    reader = GraphReader(device, blobs, ranges, trusted)
    specs = tuple(_decode_input(spec, reader) for spec in manifest["inputs"])
    for spec in specs:
        largest = symbols.profile(spec.sizes, ranges)[-1]
        limits.check(max(largest, default=0), limits.MAX_ELEMENTS, "an input's size")
    names = [typed(name, str) for name in manifest["argument_names"]]
    state = [reader.tensor(x).to(reader.device(x["device"]), copy=True) for x in manifest["state"]]
    missing: list[str] = []
    defaults = typed(values.decode(manifest.get("defaults")), dict | None)
    convention = CallingConvention(
        Signature(specs, ranges, tuple(map(expressions.decode, manifest["guards"])), profiles),
        CallStructure(nesting.decode(manifest["arguments"], missing), names, defaults),
        nesting.decode(manifest["results"], missing),
        reader.graph(manifest["epilogue"]),
        state,
        [range(len(specs))[index] for index in manifest["mutated"]],
        typed(manifest["is_capturable"], bool),
        _counts(manifest["weight_shapes"]),
        {name: BufferView(*values.decode(x)) for name, x in manifest.get("buffers", {}).items()},
        tuple(range(len(specs))[index] for index in manifest.get("resident", ())),
    )
    body = graphs.to_module(reader.graph(manifest["body"]))
    body.meta[blueprint.KEY] = blueprint.decode(manifest.get("blueprint"))
    body.meta[template.KEY] = template.decode(manifest.get("template"), reader)
    settings = dataclasses.replace(_settings(manifest["options"]), device=device)
    summary = _summary(**manifest["summary"])
    return Parts(convention, body, summary, _precisions(manifest), settings, missing)


def _range(low: int, usual: int, high: int) -> symbols.Range:
    if not 0 <= typed(low, int) <= typed(usual, int) <= typed(high, int):
        raise ValueError(f"a size has the range {low}, {usual}, {high}")
    limits.check(high, limits.MAX_ELEMENTS, "a size's upper bound")
    return symbols.Range(low, usual, high)


def _decode_input(spec: dict[str, Any], reader: GraphReader) -> InputSpec:
    return InputSpec(
        typed(spec["name"], str),
        typed(values.decode(spec["dtype"]), torch.dtype | None),
        spec["device"] and reader.device(spec["device"]),
        tuple(map(expressions.decode, spec["sizes"])),
        values.decode(spec["fixed"]),
        tuple(map(expressions.decode, spec.get("strides", ()))),  # the first release had none
    )


def _settings(options: dict[str, Any]) -> Settings:
    options = {**dict.fromkeys(_LATER_OPTIONS), **options}
    given = {name: values.decode(options[name]) for name in (*_OPTIONS, "torch_executed_modules")}
    ops = []
    for name in options["torch_executed_ops"]:
        try:
            ops += Settings.parse("torch_executed_ops", typed(name, str))
        except OptionError:  # an op that is not registered cannot be in a graph, so skip it
            continue
    parsed = {name: Settings.parse(name, x) for name, x in given.items() if x is not None}
    return Settings(**parsed, torch_executed_ops=frozenset(ops))


def _counts(counts: dict[str, Any]) -> dict[str, int]:
    return {name: typed(count, int) for name, count in counts.items()}


def _words(words: list[Any]) -> Any:
    return tuple(typed(word, str) for word in typed(words, list))


def _summary(
    segments: dict[str, Any], fallbacks: list[Any], notes: list[Any], quantized: Any = None
) -> SupportSummary:
    return SupportSummary(
        {name: _counts(ops) for name, ops in segments.items()},
        [(op, place, reason) for op, place, reason in map(_words, fallbacks)],
        _words(notes),
        _words(quantized or []),  # the first release had none
    )


def _precisions(manifest: dict[str, Any]) -> PrecisionReport | None:
    if (report := manifest["precisions"]) is None:
        return None
    kinds = Row.__annotations__.values()
    rows = [Row(*map(typed, values.decode(row), kinds)) for row in report["rows"]]
    low = typed(values.decode(report["low"]), torch.dtype)
    return PrecisionReport(low, rows, _words(report["notes"]))

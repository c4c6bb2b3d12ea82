"""The compiler's passes, in order. Both frontends, and every search, run this one list."""

import contextlib
import copy
import dataclasses
import logging
import sys
from collections.abc import Callable, Iterator

import torch
from torch.fx import Graph, GraphModule, Node

from refcompiler import support
from refcompiler.autocast import casting, planning
from refcompiler.calibration.batches import Data
from refcompiler.errors import UnsupportedError
from refcompiler.ir import graphs
from refcompiler.ir.functional import FunctionalGraph
from refcompiler.ir.precision_report import PrecisionReport
from refcompiler.ir.program import Program, warn_of_training, weight_shapes
from refcompiler.lowering import (
    aliasing,
    attention,
    batch_norm,
    bodies,
    caches,
    complex_numbers,
    counts,
    decoders,
    epilogue,
    folding,
    functionalization,
    matmuls,
    quantization,
    quantized_products,
    regions,
    sizes,
    strides,
)
from refcompiler.lowering.decomposer import Decomposer
from refcompiler.lowering.subgraphs import SubgraphTracer
from refcompiler.options.settings import Settings
from refcompiler.partitioning import SupportSummary, partitioner
from refcompiler.runtime import assembly
from refcompiler.runtime.capturability import is_capturable
from refcompiler.runtime.convention import CallingConvention
from refcompiler.runtime.isolation import FaultFinder
from refcompiler.runtime.module import CompiledModule
from refcompiler.runtime.runtime_cache import RuntimeCache, runtime_cache_for
from refcompiler.runtime.segment import Built, segments_of
from refcompiler.storage import cache

logger = logging.getLogger(__name__)


class Compilation:
    """A program on its way through the passes. Each pass sets or changes some of the attributes."""

    graph: Graph  # the graph that the next pass works on
    functional: FunctionalGraph  # the model's own ops, before any is cast or decomposed
    plan: planning.Plan | None = None  # each node's precision, under autocast
    precisions: PrecisionReport | None = None
    state: list[torch.Tensor]  # the compiled module's copies of the weights that the model mutates
    epilogue: Graph
    partitioned: GraphModule
    summary: SupportSummary
    module: CompiledModule

    def __init__(
        self,
        program: Program,
        settings: Settings,
        data: Data | None = None,
        runtime_cache: RuntimeCache | None = None,
    ) -> None:
        self.program, self.data, self.graph = program, data, program.graph
        self.settings = dataclasses.replace(settings, device=program.device)
        self.tracer = SubgraphTracer(program.fake_mode)
        self.weight_shapes = weight_shapes(program.graph)
        is_dynamic = bool(program.signature.ranges)
        self.runtime_cache = runtime_cache or runtime_cache_for(program.device, is_dynamic)
        self._passes_done = 0

    def run(self, through: "Pass | None" = None) -> "Compilation":
        """Run the next passes, up to and including `through`; by default, all that remain."""
        end = len(PASSES) if through is None else PASSES.index(through) + 1
        with plain_torch(self.program.device):
            for each in PASSES[self._passes_done : end]:
                each(self)
                self._passes_done += 1
        return self

    def fork(self) -> "Compilation":
        """A copy that a search can change and finish, leaving this one for its next trial.

        The two share their graph. So fork only where the next pass copies it: before `partition`,
        or before `insert_casts` if there is a plan.
        """
        return copy.copy(self)


Pass = Callable[[Compilation], None]


def check_program(c: Compilation) -> None:
    debug(c.settings, "exported graph", c.graph)
    if c.program.is_whole_model:
        support.warn_of_absent_modules(c.graph, c.settings)
    warn_of_training(c.graph)


def record_origins(c: Compilation) -> None:
    """Record each node's exported name and op, which autocast rules and reports refer to."""
    for node in c.graph.nodes:
        node.meta[graphs.ORIGIN] = node.name, node.target


def expand_autocast_regions(c: Compilation) -> None:
    c.graph = regions.apply_autocast(c.graph, c.tracer, c.program.device)


def expose_aliasing(c: Compilation) -> None:
    aliasing.merge_overlapping_weights(c.graph, c.tracer)
    if c.program.call is not None:  # Dynamo checks strides itself
        signature = aliasing.pin_strides(c.program.signature, c.graph, c.tracer)
        c.program = dataclasses.replace(c.program, signature=signature)
    aliasing.drop_contiguous_markers(c.graph)


def functionalize(c: Compilation) -> None:
    c.functional = functionalization.functionalize(c.graph, c.tracer, c.settings)
    c.graph, c.state = c.functional.graph, c.functional.state


def plan_precisions(c: Compilation) -> None:
    """This comes before `decompose`, so that autocast's rules see the ops as the model has them."""
    if c.settings.enable_autocast:
        c.plan = planning.make_plan(c.functional, c.program, c.settings, c.tracer, c.data)


def insert_casts(c: Compilation) -> None:
    if c.plan is not None:
        mixed, c.precisions = casting.apply(c.functional, c.plan, c.tracer)
        c.graph, c.state = mixed.graph, mixed.state


def split_off_epilogue(c: Compilation) -> None:
    c.epilogue = epilogue.split_off(c.graph, c.functional.updated, c.tracer)


def drop_unused_random_ops(c: Compilation) -> None:
    folding.drop_unused_random_ops(c.graph)


def pair_complex_numbers(c: Compilation) -> None:
    complex_numbers.lower(c.graph, c.tracer, c.settings)


def bound_counts(c: Compilation) -> None:
    counts.mark(c.graph)


def write_caches_in_place(c: Compilation) -> None:
    """Only where an engine can do it, so that the segments stay as they are."""

    def accepts(node: Node, is_consecutive: bool) -> bool:
        return is_consecutive and not support.refusal(node, c.settings)

    caches.write_in_place(c.graph, c.epilogue, accepts)


def lower_quantized_layers(c: Compilation) -> None:
    strides.resolve(c.graph, c.tracer, c.settings)  # while the examples have eager's strides
    quantization.expand(c.graph, c.tracer, c.settings)
    quantized_products.fuse(c.graph, c.tracer, c.settings)


def decompose(c: Compilation) -> None:
    logger.info("lowering %d nodes", len(c.graph.nodes))
    c.graph = Decomposer(c.tracer, c.settings).run(c.graph)


def fold_batch_norms(c: Compilation) -> None:
    batch_norm.fold_into_convolutions(c.graph, c.tracer.fake_mode, c.settings)


def fold_constants(c: Compilation) -> None:
    folding.fold_constants(c.graph)


def group_attention_heads(c: Compilation) -> None:
    attention.group_heads(c.graph, c.settings)


def share_weights(c: Compilation) -> None:
    """A decoder is compiled several times over, for its prompt and for each kind of step."""
    is_wanted = c.settings.share_weights
    if is_wanted is None:
        is_wanted = not c.settings.enable_weight_streaming and decoders.is_decoder(c.graph)
    if is_wanted:
        matmuls.merge_siblings(c.graph, c.tracer, c.settings)
        decoders.mark_shared(c.graph, c.tracer)


def lower_bodies(c: Compilation) -> None:
    """Send each branch and loop body through these same passes, up to `partition`."""

    def passes(body: Graph) -> Graph:
        program = dataclasses.replace(c.program, graph=body, call=None, is_whole_model=False)
        inner = Compilation(program, settings, None, c.runtime_cache).run(through=hoist_sizes)
        if inner.functional.updated:
            raise UnsupportedError("a branch or a loop's body writes to one of its operands")
        epilogue.rejoin(inner.graph, inner.epilogue)
        return inner.graph

    settings = dataclasses.replace(c.settings, enable_autocast=False)
    bodies.lower(c.graph, settings, passes)


def copy_aliased_outputs(c: Compilation) -> None:
    epilogue.unshare_outputs(c.graph)


def hoist_sizes(c: Compilation) -> None:
    sizes.hoist(c.graph)
    sizes.hoist_counts(c.graph)


def partition(c: Compilation) -> None:
    debug(c.settings, "lowered graph", c.graph)
    c.partitioned, c.summary = partitioner.partition(c.graph, c.settings)
    debug(c.settings, "partitions", c.summary)


def build_engines(c: Compilation) -> None:
    if c.settings.dryrun:
        print(f"Dry run: nothing was built, and the module runs in PyTorch.\n{c.summary}")
        return
    profiles = c.program.signature.engine_profiles
    finder = FaultFinder(profiles, c.settings)
    kept: dict[tuple[Node, ...], Built] = {}  # engines from before the graph was partitioned again
    while True:
        body = c.partitioned
        calls = assembly.segment_calls(body, c.summary)
        groups = {str(call.target): call.meta[graphs.GROUP] for call in calls}
        entry = cache.Entry(body, c.summary, profiles, c.settings)
        found = entry.read()
        reused = {name: kept[group] for name, group in groups.items() if group in kept}
        runtime_cache, stored = found or (c.runtime_cache, reused)
        failures = assembly.try_segments(
            body, c.summary, profiles, c.settings, runtime_cache, stored
        )
        segments = segments_of(body)
        if not finder.pin_causes(failures):
            break
        kept.update({groups[name]: segment.built() for name, segment in segments.items()})
        partition(c)
    finder.report()
    c.summary = assembly.leave_to_pytorch(c.summary, failures)
    if found is None and not failures:
        entry.write(body)
    if c.program.call is None:
        for segment in segments.values():
            segment.source = None  # only `save` reads it, and it takes no `torch.compile` graph


def warn_of_no_engine(c: Compilation) -> None:
    """Between graph breaks, a graph with no engine is usual, and says little about the model."""
    if c.program.is_whole_model and not c.settings.dryrun:
        partitioner.warn_of_no_engine(c.summary)


def make_module(c: Compilation) -> None:
    assembly.prepare_for_pytorch(c.partitioned)
    program = c.program
    count = len(program.signature.specs)
    resident = [index for index in decoders.cache_inputs(c.graph) if index < count]
    convention = CallingConvention(
        signature=program.signature,
        call=program.call,
        out_spec=program.out_spec,
        epilogue=c.epilogue,
        state=c.state,
        mutated=[index for index in c.functional.updated if index < count],
        is_capturable=is_capturable(c.graph, program.device),
        weight_shapes=c.weight_shapes,
        buffers=c.functional.buffers,
        resident=tuple(sorted({*program.resident, *resident})),
    )
    c.module = CompiledModule(convention, c.partitioned, c.summary, c.precisions, c.settings)
    c.module.trained_weight = program.trained_weight


PASSES: tuple[Pass, ...] = (
    check_program,
    record_origins,
    expand_autocast_regions,
    expose_aliasing,
    functionalize,
    plan_precisions,  # an error budget forks after this, to try other plans
    insert_casts,
    split_off_epilogue,
    drop_unused_random_ops,
    pair_complex_numbers,
    bound_counts,
    write_caches_in_place,
    lower_quantized_layers,
    decompose,
    fold_batch_norms,
    fold_constants,
    group_attention_heads,
    share_weights,
    lower_bodies,
    copy_aliased_outputs,
    hoist_sizes,  # measured placement forks after this, to try other partitions
    partition,
    build_engines,
    warn_of_no_engine,
    make_module,
)


@contextlib.contextmanager
def plain_torch(device: torch.device) -> Iterator[None]:
    """Switch off the caller's grad, inference and autocast modes, and restore its random state."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        yield


def debug(settings: Settings, title: str, content: object) -> None:
    if settings.debug:
        print(f"refcompiler: {title}\n{content}\n", file=sys.stderr)

"""Turns a graph from `torch.compile` into a `Program` for one call's arguments."""

import contextlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Interpreter, Node, traceback
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from refcompiler import torch_compat
from refcompiler.errors import ExportError, first_line
from refcompiler.export import ranges
from refcompiler.ir import graphs, recurrence, subclasses, symbols
from refcompiler.ir.program import Program, flatten
from refcompiler.ir.signature import InputSpec, Signature
from refcompiler.ir.symbols import Range
from refcompiler.lowering import decoders
from refcompiler.torch_compat import (
    FakeTensor,
    FakeTensorMode,
    LocalSource,
    ValueRanges,
    enable_python_dispatcher,
)
from refcompiler.torch_compile import call_site

POSITION = "position"  # meta key of a frozen argument: its index among Dynamo's arguments


class DynamoGraph:
    """A graph of Python-level torch calls, whose inputs include the weights.

    A weight of a tensor subclass counts as one input for each plain tensor inside it.
    """

    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self.inputs: list[Node] = []
        self._flattened: list[Any] = []  # for each of Dynamo's arguments, the paths of its tensors
        examples: list[Any] = []
        self._readers: list[tuple[int, Any]] = []  # how to get each input from an argument
        for index, node in enumerate(graphs.placeholders(module.graph)):
            example = node.meta.get("example_value")
            weight = example if _is_weight(node) else None
            self._flattened.append(subclasses.flatten(weight, lambda path, _: path[1:]))
            for path in subclasses.leaves(self._flattened[-1]):
                read = operator.attrgetter(path) if path else None
                self._readers.append((index, read))
                examples.append(read(example) if read else example)
                self.inputs.append(node)
        self._has_subclasses = any(self._flattened)
        # Read now: Dynamo clears its bookkeeping once the backend returns.
        self.sizes = [
            [symbols.expression(size) for size in getattr(example, "shape", [example])]
            if isinstance(example, torch.Tensor | torch.SymInt)
            else []
            for example in examples
        ]
        self.bounds = {
            size.node.expr: size.node.shape_env.bound_sympy(size.node.expr)
            for example in examples
            for size in getattr(example, "shape", [example])
            if isinstance(size, torch.SymInt)
        }
        self.weights = [index for index, node in enumerate(self.inputs) if _is_weight(node)]
        self._static = [torch_compat.is_static_input(x) or _is_weight(x) for x in self.inputs]
        self.ends_the_frame = _ends_the_frame(module)
        # The grad mode that the graph leaves behind, if it sets one.
        switches = module.graph.find_nodes(op="call_function", target=torch_compat.set_grad_enabled)
        self.grad_mode = bool(switches[-1].args[0]) if switches else None
        self.wants_gradients = _wants_gradients(module)
        self.floats = [index for index, node in enumerate(self.inputs) if _is_float(node)]

    def arguments(self, args: Sequence[Any]) -> Sequence[Any]:
        """Dynamo's arguments, with one for each of `inputs`."""
        if not self._has_subclasses:
            return args
        return [read(args[index]) if read else args[index] for index, read in self._readers]

    def capture(self, args: Sequence[Any], frozen: Sequence[int], device: torch.device) -> Program:
        """Trace to ATen. The arguments at the `frozen` positions become constants."""
        if self.wants_gradients:
            raise ExportError("it turns gradients on for its own use, and engines compute none")
        for node, arg in zip(self.inputs, args, strict=True):
            if isinstance(arg, torch.Tensor) and not _is_plain(arg):
                raise ExportError(f"{node.name} is a meta or sparse tensor, or a tensor subclass")
        live = [index for index in range(len(args)) if index not in frozen]
        fake_mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        fakes, origins = self._fakes(fake_mode, args, live)
        floats = {
            self.inputs[index]: args[index].item() for index in frozen if index in self.floats
        }

        def run(*inputs: Any) -> Any:
            given = iter(inputs)
            with contextlib.ExitStack() as regions:
                whole = [subclasses.unflatten(paths, given) for paths in self._flattened]
                results = _Interpreter(self.module, floats, regions).run(*whole)
            if any(map(torch_compat.is_wrapper_subclass, results)):
                raise ExportError("it returns a tensor subclass")
            return results

        autocast = torch.get_autocast_dtype(device.type)
        ambient = autocast if torch.is_autocast_enabled(device.type) else None
        nodes = self.module.graph.nodes
        try:
            with (
                fake_mode,
                enable_python_dispatcher(),
                traceback.preserve_node_meta(),
                torch_compat.unguarded_pooling(),
                torch_compat.positive_divisors(),
                recurrence.any_length(),
            ):
                # Ops stay as the model has them, unless `vmap` or the like must rewrite them.
                as_written = not any(torch_compat.is_transform(n.target) for n in nodes)
                try:
                    traced = torch_compat.make_fx(run, *fakes, pre_dispatch=as_written)
                except RuntimeError:
                    if not self._has_subclasses:
                        raise
                    traced = torch_compat.make_fx(run, *fakes)  # for one that acts at dispatch
        except Exception as error:
            raise ExportError(f"the graph could not be traced: {first_line(error)}") from error

        graph = flatten(graphs.from_module(traced), device, ambient)
        site = call_site.current()
        _add_enclosing_modules(graph, site)
        for index, node in enumerate(graphs.placeholders(graph)):
            node.meta["val"] = fakes[index]
            if index in frozen:
                with graph.inserting_before(node):
                    constant = graphs.add_constant(graph, args[index].detach(), fakes[index])
                constant.meta[POSITION] = index
                node.replace_all_uses_with(constant)
                graph.erase_node(node)

        examples = [fakes[index] for index in live]
        specs = [InputSpec.like(self.inputs[index].name, fakes[index]) for index in live]
        hints, bounds = ranges.hints_of(examples), {}
        growing = _cache_lengths(graph, graphs.tensors_in(examples), hints)
        assert fake_mode.shape_env is not None
        for symbol, hint in hints.items():
            outer, own = self.bounds[origins[symbol]], fake_mode.shape_env.var_to_range[symbol]
            high = outer.upper if outer.upper <= _FAR * hint else ranges.headroom(hint)
            if symbol in growing:
                high = max(high, _MIN_CACHE_LENGTH)
            wanted = Range(int(max(outer.lower, 2)), hint, int(min(high, outer.upper)))
            bounds[symbol] = ranges.clamp(wanted, own.lower, own.upper)
        guards = ranges.extract_guards(graph, fake_mode.shape_env)
        signature = Signature(tuple(specs), ranges.buildable(bounds, guards, hints), tuple(guards))
        for symbol, (low, _, high) in signature.ranges.items():  # for the stages that follow
            fake_mode.shape_env.var_to_range[symbol] = ValueRanges(low, high)
        is_last = self.ends_the_frame and not site.is_nested
        real = [
            args[index].detach() if torch.is_tensor(args[index]) else args[index] for index in live
        ]
        return Program(
            graph,
            fake_mode,
            device,
            signature,
            examples=real,
            samples=lambda: real,
            is_whole_model=is_last and not site.is_resumed,
            returns_to_caller=is_last,
            resident=[place for place, index in enumerate(live) if self._static[index]],
            trained_weight=next(
                (self.inputs[i].name for i in self.weights if args[i].requires_grad), None
            ),
        )

    def _fakes(
        self, fake_mode: FakeTensorMode, args: Sequence[Any], live: Sequence[int]
    ) -> tuple[list[Any], dict[sympy.Symbol, sympy.Basic]]:
        """Example values, symbolic where Dynamo's are, and Dynamo's name for each symbol."""
        shape_env = fake_mode.shape_env
        assert shape_env is not None
        fakes = list(args)
        ours: dict[sympy.Basic, torch.SymInt] = {}
        origins = {}

        def tie(theirs: sympy.Basic, size: Any) -> None:
            if isinstance(size, torch.SymInt):
                origins[torch_compat.original_expression(size)] = theirs
                torch_compat.assume(size == ours.setdefault(theirs, size))

        for index, arg in enumerate(args):
            if isinstance(arg, torch.Tensor):
                sizes = self.sizes[index] if index in live else []
                varies = {dim for dim, size in enumerate(sizes) if size.free_symbols}
                kinds = [
                    DimDynamic.DYNAMIC if dim in varies else DimDynamic.STATIC
                    for dim in range(arg.dim())
                ]
                fakes[index] = fake = fake_mode.from_tensor(
                    arg.detach(),
                    # With a source, `item()` on a float64 scalar would look like a known size.
                    source=LocalSource(f"input{index}") if arg.dim() else None,
                    symbolic_context=StatelessSymbolicContext(dynamic_sizes=kinds),
                )
                for theirs, size in zip(sizes, fake.shape, strict=False):
                    tie(theirs, size)
        for index, arg in enumerate(args):
            if type(arg) is int and self.sizes[index] and self.sizes[index][0].free_symbols:
                [theirs] = self.sizes[index]
                if theirs not in ours and arg >= 2:
                    source = LocalSource(f"input{index}")
                    symbol = shape_env.create_symbol(arg, source, DimDynamic.DYNAMIC)
                    tie(theirs, shape_env.create_symintnode(symbol, hint=arg, source=source))
                fakes[index] = ours.get(theirs, arg)
        return fakes, origins


# Dynamo's upper bound on a size is not used if it exceeds this many times the example's size.
_FAR = 1024
# A cache that grows with each token would otherwise outgrow several engines in one generation.
_MIN_CACHE_LENGTH = 4096


def _cache_lengths(
    graph: Graph, inputs: Sequence[torch.Tensor], hints: Mapping[sympy.Symbol, int]
) -> set[sympy.Symbol]:
    """The sizes that grow with each token: those of a decoder's cache, and its mask's, one more."""
    lengths = {hints[s] for s in symbols.symbols_in([x.shape[2] for x in inputs if x.dim() == 4])}
    if not lengths or not decoders.is_decoder(graph):
        return set()
    batches = symbols.symbols_in([x.shape[:1] for x in inputs if x.dim() > 1])
    return {s for s, hint in hints.items() if lengths & {hint, hint - 1}} - batches


def _ends_the_frame(module: GraphModule) -> bool:
    """Whether all the graph's outputs are returned: not kept for later code, nor stored."""
    reason = getattr(module, "compile_subgraph_reason", None)
    stores = torch_compat.frame_changes_existing_objects()
    return not (stores or (reason and reason.graph_break))


def _add_enclosing_modules(graph: Graph, site: call_site.CallSite) -> None:
    """Add the enclosing modules to each node's module stack. Dynamo omits them after a break."""
    paths = (
        {module: path for path, module in site.root.named_modules()}
        if site.root is not None
        else {}
    )
    outer = [(paths.get(module, ""), type(module)) for module in site.modules]
    prefix = outer[-1][0] if outer else ""
    for node in graph.nodes:
        inner = [
            (f"{prefix}.{path}".strip("."), kind) for path, kind in graphs.modules_around(node)
        ]
        node.meta["nn_module_stack"] = dict(enumerate([*outer, *inner]))


def _is_weight(node: Node) -> bool:
    """A static tensor that no module holds, such as a cache argument, is expected to change."""
    example = node.meta.get("example_value")
    is_held = torch_compat.is_static_input(node) and torch_compat.is_module_attribute(node)
    is_readable = _is_plain(example) or torch_compat.is_wrapper_subclass(example)
    return (isinstance(example, torch.nn.Parameter) or is_held) and is_readable


def _is_plain(x: Any) -> bool:
    kinds = (torch.Tensor, torch.nn.Parameter, FakeTensor)
    return type(x) in kinds and x.layout == torch.strided and x.device.type != "meta"


def _wants_gradients(module: GraphModule) -> bool:
    """Whether the graph itself asks for a result that has a gradient, for later code to use."""
    results = [
        node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes
    ]
    asks = not torch.is_grad_enabled() or any(
        node.target == "requires_grad_" or node.kwargs.get("requires_grad")
        for node in module.graph.nodes
    )
    return asks and any(x.requires_grad for x in graphs.tensors_in(results))


def _is_float(node: Node) -> bool:
    """Whether an input is a varying Python float, which Dynamo passes as a 0-dim tensor."""
    return bool(getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)) and all(
        user.target == "item" for user in node.users
    )


class _Interpreter(Interpreter):
    """Runs a Dynamo graph for tracing, with frozen floats inlined and autocast regions applied."""

    def __init__(
        self, module: GraphModule, floats: Mapping[Node, float], regions: contextlib.ExitStack
    ) -> None:
        super().__init__(module)
        self.floats, self.regions = floats, regions

    def run_node(self, n: Node) -> Any:
        if n.target == "item" and n.args[0] in self.floats:
            return self.floats[n.all_input_nodes[0]]
        if n.target is torch_compat.data_attribute:  # tracing would lose track of the result
            return self.env[n.all_input_nodes[0]].detach()
        if n.target is torch.ops.higher_order.tag_activation_checkpoint:  # it only saves memory
            body, *operands = self.fetch_args_kwargs_from_env(n)[0]
            return _Interpreter(body, {}, self.regions).run(*operands)
        # While tracing, these two functions are recorded without taking effect.
        if n.target is torch_compat.enter_autocast:
            region = self.regions.enter_context(contextlib.ExitStack())
            region.enter_context(torch.autocast(*n.args))  # type: ignore[arg-type]
            return region
        if n.target is torch_compat.exit_autocast:
            return self.env[n.all_input_nodes[0]].close()
        return super().run_node(n)

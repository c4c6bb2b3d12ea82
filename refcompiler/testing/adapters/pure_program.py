"""Exports a model as a function from tensors to tensors, and does the rest of a call in Python."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
)
from torch.fx import GraphModule, Node

from refcompiler.ir import graphs, symbols
from refcompiler.testing.adapters.base import Request
from refcompiler.testing.adapters.export_shapes import Assumptions, examples_of
from refcompiler.testing.outcomes import Wrong
from refcompiler.torch_compat import OperatorBase, is_alias, pytree

_DTYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
_TENSOR, _NUMBER = object(), object()  # stand for the leaves that the program takes or computes


@dataclasses.dataclass
class _Nest:
    """Nested values, less those that pass through the program."""

    leaves: list[Any]
    spec: pytree.TreeSpec

    @classmethod
    def split(cls, nest: Any) -> tuple["_Nest", list[torch.Tensor]]:
        leaves, spec = pytree.tree_flatten(nest)
        tensors = []
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                tensors.append(leaf)
                leaves[index] = _TENSOR
            elif type(leaf) in _DTYPES and not _is_size(leaf):
                tensors.append(torch.scalar_tensor(leaf, dtype=_DTYPES[type(leaf)]))
                leaves[index] = _NUMBER
        return cls(leaves, spec), tensors

    def fill(self, tensors: Sequence[torch.Tensor], sizes: Mapping[Any, Any]) -> Any:
        rest = iter(tensors)

        def filled(leaf: Any) -> Any:
            if isinstance(leaf, torch.SymInt):
                return int(symbols.expression(leaf).xreplace(sizes))
            return next(rest) if leaf is _TENSOR else next(rest).item() if leaf is _NUMBER else leaf

        return pytree.tree_unflatten(map(filled, self.leaves), self.spec)


def _is_size(leaf: Any) -> bool:
    """Whether it follows from the inputs' shapes, so that the compiler need not compute it."""
    return isinstance(leaf, torch.SymInt) and not symbols.depends_on_data(leaf)


class _Flat(nn.Module):
    """Returns the new values of reassigned buffers, then the model's tensors."""

    def __init__(self, model: nn.Module, arguments: _Nest, note: Callable[..., None]) -> None:
        super().__init__()
        # Export undoes changes to attributes, so findings leave through `note`.
        self.model, self.arguments, self.note = model, arguments, note
        # The guards of `program.module()` fail on `*tensors`, so each gets a name.
        names = _names(sum(leaf is _TENSOR for leaf in arguments.leaves))
        named = [inspect.Parameter(x, inspect.Parameter.POSITIONAL_OR_KEYWORD) for x in names]
        forward: Any = functools.wraps(self._call)(lambda *tensors: self._call(*tensors))
        forward.__signature__ = inspect.Signature(named)
        self.forward = forward

    def _call(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        before = dict(self.named_buffers(remove_duplicate=False))
        args, kwargs = self.arguments.fill(tensors, {})
        outputs, results = _Nest.split(self.model(*args, **kwargs))
        assigned = {}
        # Export itself would miss `self.buffer = x` in a submodule, which the model now is.
        for name, old in before.items():
            if (new := self.get_buffer(name)) is not old:
                owner, _, attribute = name.rpartition(".")
                setattr(self.get_submodule(owner), attribute, old)
                if (new.shape, new.dtype) != (old.shape, old.dtype):
                    raise ValueError(f"forward changes the shape or dtype of {name}")
                assigned[name] = new
        self.note(outputs, list(assigned))
        return (*assigned.values(), *results)


def _names(count: int) -> list[str]:
    return [f"input_{index}" for index in range(count)]


class PureProgram:
    """A request's exported `program`, which mutates nothing, and the steps around a call of it.

    The program takes the tensor arguments, then the weights that the model changes. It returns the
    new values of the inputs that the model changes, then the model's tensors.
    """

    def __init__(self, request: Request, decompositions: Mapping[Any, Any]) -> None:
        leaves, shapes = examples_of(request)
        spec = pytree.tree_structure((request.args, request.kwargs))
        self._arguments, tensors = _Nest.split(pytree.tree_unflatten(leaves, spec))
        # Export would merge two inputs that are given the same tensor.
        tensors = [
            x.detach() if any(x is y for y in tensors[:i]) else x for i, x in enumerate(tensors)
        ]
        notes: list[Any] = []
        flat = _Flat(request.module, self._arguments, lambda *found: notes.append(found))
        exported = torch.export.export(flat, tuple(tensors), dynamic_shapes=shapes, strict=False)
        exported = exported.run_decompositions(decompositions)
        self._outputs, assigned = notes[-1]

        signature = exported.graph_signature
        mutated = [x.target for x in signature.output_specs if x.kind != OutputKind.USER_OUTPUT]
        changed, arguments = [*mutated, *assigned], list(signature.user_inputs)
        state = [name for name in dict.fromkeys(changed) if name not in arguments]
        weights = {**exported.constants, **exported.state_dict}
        self._state = [weights[name] for name in state]
        self._written = [[*arguments, *state].index(name) for name in changed]
        self.program = _without_mutation(exported, state, (*tensors, *self._state))

        graph = self.program.graph
        inputs = graphs.placeholders(graph)[::-1][: len(tensors) + len(state)][::-1]
        self._assumptions = Assumptions(graphs.value(inputs))
        self._contiguous = [x.is_contiguous() for x in (*tensors, *self._state)]
        results: Any = graph.output_node().args[0]
        updates = dict(zip(results[: len(mutated)], self._written, strict=False))
        self._views = [_view_of(node, updates) for node in results[len(changed) :]]

    def inputs(self, args: Any, kwargs: Any) -> tuple[list[torch.Tensor], Mapping[Any, Any]]:
        """A call's inputs, and its symbolic sizes. Raises if the program does not hold for it."""
        arguments, tensors = _Nest.split((args, kwargs))
        # By `repr`, NaN equals itself, and 1 differs from 1.0.
        if repr(arguments) != repr(self._arguments):
            raise ValueError("it fixed the nesting of the arguments, and those that are no tensors")
        inputs = [*tensors, *self._state]
        return inputs, self._assumptions.check(inputs)

    def as_traced(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Where the example was contiguous, the graph's views may rely on that."""
        pairs = zip(inputs, self._contiguous, strict=True)
        return [x.detach().contiguous() if was else x.detach() for x, was in pairs]

    def finish(
        self,
        inputs: Sequence[torch.Tensor],
        sizes: Mapping[Any, Any],
        results: Sequence[torch.Tensor],
    ) -> Any:
        """Write new values to the inputs that the model changes, and nest the other results."""
        targets = [inputs[index] for index in self._written]
        count = len(targets) + len(self._views)
        if torch.is_tensor(results) or len(results) != count:
            got = "a bare tensor" if torch.is_tensor(results) else len(results)
            raise Wrong(f"expected a sequence of {count} tensors, but got {got}", kind="shape")
        # A result may be an input's old value, which is about to be overwritten.
        results = [x.clone() if any(is_alias(x, y) for y in targets) else x for x in results]
        for target, new in zip(targets, results, strict=False):
            # `copy_` would hide these faults, by broadcasting and casting.
            for kind in ("shape", "dtype"):
                if (wanted := getattr(target, kind)) != (found := getattr(new, kind)):
                    raise Wrong(f"a mutated input's {kind} is {found}, not {wanted}", kind=kind)
            target.detach().copy_(new)
        outputs = zip(self._views, results[len(targets) :], strict=True)
        return self._outputs.fill([view(inputs) if view else x for view, x in outputs], sizes)


def _view_of(node: Node, updates: Mapping[Node, int]) -> Callable[..., Any] | None:
    """If a result is a view of a mutated input, a function that takes it from the inputs."""
    if node in updates:
        index = updates[node]
        return lambda inputs: inputs[index]
    if node.op != "call_function" or len(node.all_input_nodes) != 1 or not graphs.is_view(node):
        return None
    base = _view_of(node.all_input_nodes[0], updates)
    op: Any = node.target
    args, kwargs = node.args[1:], node.kwargs
    return base and (lambda inputs: op(base(inputs), *args, **kwargs))


def _without_mutation(
    exported: ExportedProgram, state: Sequence[Any], examples: tuple[Any, ...]
) -> ExportedProgram:
    """The same graph, with `state` as its last arguments and every result an ordinary output."""
    graph, signature = exported.graph, exported.graph_signature
    nodes = {node.name: node for node in graphs.placeholders(graph)}
    specs = [spec for spec in signature.input_specs if spec.target not in state]
    last = next(node for node in graph.nodes if node.op != "placeholder")
    for name in state:
        [spec] = [spec for spec in signature.input_specs if spec.target == name]
        last.prepend(nodes[spec.arg.name])
        specs.append(InputSpec(InputKind.USER_INPUT, spec.arg, None))
    outputs = [OutputSpec(OutputKind.USER_OUTPUT, x.arg, None) for x in signature.output_specs]
    nesting = pytree.tree_structure((examples, {})), pytree.tree_structure((0,) * len(outputs))
    call = ModuleCallSignature([], [], *nesting, forward_arg_names=_names(len(examples)))
    return ExportedProgram(
        root=exported.graph_module,
        graph=graph,
        graph_signature=ExportGraphSignature(specs, outputs),
        state_dict={name: x for name, x in exported.state_dict.items() if name not in state},
        range_constraints=exported.range_constraints,
        module_call_graph=[ModuleCallEntry("", call)],
        example_inputs=(examples, {}),
        constants={name: x for name, x in exported.constants.items() if name not in state},
    )


def tensor_ops(gm: GraphModule) -> Iterator[str]:
    """The ops that return tensors, which excludes size arithmetic and assertions."""
    for node in gm.graph.nodes:
        results = pytree.tree_leaves(node.meta.get("val", torch.empty(0)))
        if isinstance(node.target, OperatorBase) and any(map(torch.is_tensor, results)):
            yield str(node.target)

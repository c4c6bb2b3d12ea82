"""Turns a case into programs: the graphs that Dynamo hands a backend, with their inputs."""

import ast
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from refcompiler.testing.adapters import TORCH_COMPILE, DynamoBackend, Request
from refcompiler.testing.adapters.literals import literal
from refcompiler.testing.cases import Case
from refcompiler.testing.runner.execution import fresh_dynamo
from refcompiler.testing.shrinking.program import Program, Step, copy


def programs_of(case: Case, device: torch.device) -> list[Program]:
    module = case.build(device)
    graphs: list[tuple[GraphModule, list[Sequence[Any]], set[int]]] = []

    def recording(gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        calls: list[Sequence[Any]] = []
        own = set(map(id, (*module.parameters(), *module.buffers())))
        graphs.append((gm, calls, {i for i, x in enumerate(example_inputs) if id(x) in own}))

        def run(*args: Any) -> Any:
            calls.append(list(map(copy, args)))
            return gm(*args)

        return run

    with fresh_dynamo(), torch.no_grad():
        request = Request(TORCH_COMPILE, module, *case.calls(device)[0], case.leaves)
        compiled = DynamoBackend("recording", recording).compile(request)
        for args, kwargs in case.calls(device):
            compiled.run(*args, **kwargs)
    return [_program(*graph) for graph in graphs if graph[1]]


def _program(gm: GraphModule, calls: Sequence[Sequence[Any]], weights: set[int]) -> Program:
    """Parse the graph's generated source, so that each op is written as the backend saw it."""
    code = gm.graph.python_code("self")
    function = next(x for x in ast.parse(code.src).body if isinstance(x, ast.FunctionDef))
    names = [argument.arg for argument in function.args.args[1:]]
    steps, outputs = _sizes_as_steps(gm, names), []
    derived = {step.name for step in steps}
    for statement in function.body:
        if isinstance(statement, ast.Return) and statement.value is not None:
            outputs = [x.id for x in ast.walk(statement.value) if isinstance(x, ast.Name)]
        elif isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is not None:
            steps += _steps(statement, len(steps))
    used = {name for step in steps for name in step.reads} - {"torch"}
    inputs = [(i, name) for i, name in enumerate(names) if i not in weights and name not in derived]
    return Program(
        steps,
        outputs,
        [{name: call[i] for i, name in inputs} for call in calls],
        {names[i]: calls[0][i] for i in sorted(weights)},
        {name: _import(name, value) for name, value in code.globals.items() if name in used},
    )


def _steps(statement: Any, position: int) -> list[Step]:
    target: Any = statement.target if isinstance(statement, ast.AnnAssign) else statement.targets[0]
    value = ast.unparse(statement.value)
    if isinstance(target, ast.Subscript):
        key = ast.unparse(target.slice)
        return [
            Step(f"write{position}", f"{ast.unparse(target.value)}.__setitem__({key}, {value})")
        ]
    return [] if value == "None" else [Step(target.id, value)]  # FX frees names by `x = None`


def _sizes_as_steps(gm: GraphModule, names: Sequence[str]) -> list[Step]:
    """Replace the arguments that Dynamo adds for dynamic sizes by `x.size(dim)` steps."""
    examples = [node.meta.get("example_value") for node in gm.graph.find_nodes(op="placeholder")]
    sizes = {
        str(size): f"{name}.size({dim})"
        for name, example in zip(names, examples, strict=True)
        for dim, size in enumerate(getattr(example, "shape", ()))
    }
    return [
        Step(name, sizes[str(example)])
        for name, example in zip(names, examples, strict=True)
        if isinstance(example, torch.SymInt) and str(example) in sizes
    ]


def _import(name: str, value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return f"import {value.__name__} as {name}"
    if isinstance(value, float):
        return f"{name} = {literal(value)}"
    return f"from {value.__module__} import {value.__name__} as {name}"

"""Reads a file of templates, and expands each program in it into its variants."""

import ast
import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

FLAGS = (
    "captures_data",
    "costly",
    "integers",
    "layer",
    "special",
    "exact_casts",
    "float32_only",
    "no_gradients",
    "full_tier",
    "may_fall_back",
)
OPERANDS = ("X", "W", "B", "I", "M")

Statements = Sequence[ast.stmt]


@dataclasses.dataclass(frozen=True)
class Variant:
    """One program, with every choice made. Its last statement is a `return`."""

    statements: Statements
    is_base: bool  # every `vary` has its first alternative

    @functools.cached_property
    def text(self) -> str:
        return " ".join("; ".join(map(ast.unparse, self.statements)).split())


@dataclasses.dataclass(frozen=True)
class Template:
    name: str
    flags: frozenset[str]
    programs: Sequence[Statements]

    def variants(self) -> list[Variant]:
        found = [Variant(*pair) for program in self.programs for pair in _expand(program, True)]
        unique: dict[str, Variant] = {}
        for variant in found:
            unique.setdefault(variant.text, variant)
        return list(unique.values())

    def uses(self, name: str) -> bool:
        nodes = (node for program in self.programs for node in _walk(program))
        return any(isinstance(node, ast.Name) and node.id == name for node in nodes)


@functools.cache
def read(folder: Path) -> list[Template]:
    """The templates in a folder's `.txt` files."""
    return [x for path in sorted(folder.glob("*.txt")) for x in parse(path.read_bytes(), str(path))]


def parse(source: str | bytes, path: str = "<template>") -> list[Template]:
    """The templates in a text. `path` names it in an error."""
    return [_template(definition, path) for definition in ast.parse(source, path).body]


def _template(definition: ast.stmt, path: str) -> Template:
    where = f"{path}, line {definition.lineno}"
    if not (
        isinstance(definition, ast.FunctionDef) and isinstance(definition.body[-1], ast.Return)
    ):
        raise ValueError(f"{where}: a template is a `def` that ends with `return`")
    flags = frozenset(map(ast.unparse, definition.decorator_list))
    if unknown := flags.difference(FLAGS):
        raise ValueError(f"{where}: {', '.join(unknown)} is not one of {', '.join(FLAGS)}")
    for node in _pairwise_in(definition.body):
        if not node.args or len(_pairwise_in([node])) > 1:
            raise ValueError(f"{where}: a `pairwise` needs choices, and none may hold another")
    programs: list[list[ast.stmt]] = [[]]
    for statement in definition.body:
        programs[-1] += _one_name_each(statement)
        if isinstance(statement, ast.Return):
            programs.append([])
    return Template(definition.name.strip("_").replace("_", "-"), flags, programs[:-1])


def _one_name_each(statement: ast.stmt) -> list[ast.stmt]:
    """`a, b = x, y` as two assignments, so that each name has an expression of its own."""
    match statement:
        case ast.Assign([ast.Tuple(names)], ast.Tuple(values)) if all(
            isinstance(name, ast.Name) and name.id not in _names(statement.value) for name in names
        ):
            pairs = zip(names, values, strict=True)
            return [ast.copy_location(ast.Assign([x], y), statement) for x, y in pairs]
    return [statement]


def is_call(node: ast.AST, *names: str) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in names


def _walk(statements: Statements) -> Iterator[Any]:
    return (node for statement in statements for node in ast.walk(statement))


def _pairwise_in(statements: Statements) -> list[Any]:
    return [node for node in _walk(statements) if is_call(node, "pairwise")]


def _expand(program: Statements, is_base: bool) -> Iterator[tuple[Statements, bool]]:
    """Each combination of `each` choices, with the base and with each single change of a `vary`.

    In each of those, every choice of a `pairwise` then meets every choice of each other one.
    """
    choice = next((node for node in _walk(program) if is_call(node, "each", "vary")), None)
    if choice is None:
        nodes = _pairwise_in(program)
        for row in _covering(tuple(len(node.args) for node in nodes)):
            picks = {node: node.args[index] for node, index in zip(nodes, row, strict=True)}
            yield replaced(list(program), picks) if picks else program, is_base
        return
    is_change = is_call(choice, "vary")
    for index, alternative in enumerate(
        choice.args if is_base or not is_change else choice.args[:1]
    ):
        chosen = [replaced(statement, {choice: alternative}) for statement in program]
        yield from _expand(chosen, is_base and not (is_change and index))


@functools.cache
def _covering(counts: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Few rows of indices, in which every two columns take every two values. The first is all 0."""
    if len(counts) < 3:
        return list(itertools.product(*map(range, counts)))
    cells = [(column, index) for column, count in enumerate(counts) for index in range(count)]
    missing = {(a, b) for a, b in itertools.combinations(cells, 2) if a[0] != b[0]}
    rows: list[tuple[int, ...]] = []
    while missing:
        row = dict(min(missing))
        for column in sorted(set(range(len(counts))) - row.keys()):
            gains = [
                sum(tuple(sorted([cell, (column, index)])) in missing for cell in row.items())
                for index in range(counts[column])
            ]
            row[column] = gains.index(max(gains))
        missing.difference_update(itertools.combinations(sorted(row.items()), 2))
        rows.append(tuple(index for _, index in sorted(row.items())))
    return rows


def replaced(node: Any, replacements: Mapping[ast.AST, ast.AST]) -> Any:
    """A copy of a tree, or of a list of trees, with some nodes replaced."""
    if isinstance(node, list):
        return [replaced(item, replacements) for item in node]
    if not isinstance(node, ast.AST):
        return node
    if node in replacements:
        return replacements[node]
    result = copy.copy(node)
    for name, value in ast.iter_fields(node):
        setattr(result, name, replaced(value, replacements))
    return result


def with_other_readers(variant: Variant) -> Iterator[Variant]:
    """Variants in which something else needs a value that a fusion would discard or overwrite.

    Each intermediate result becomes an output in turn. Then all of them, and all the weights, get a
    second reader after the pattern has run.
    """
    *steps, last = variant.statements
    assert isinstance(last, ast.Return) and last.value is not None
    intermediates, weights, inputs = [], [], []
    for step in steps:
        if isinstance(step, ast.Assign) and isinstance(step.targets[0], ast.Name):
            name = step.targets[0].id
            if is_call(step.value, "W", "B"):
                weights.append(name)
            elif is_call(step.value, "X"):
                inputs.append(name)
            elif not is_call(step.value, *OPERANDS) and _reads_tensor(step.value, steps):
                intermediates.append(name)
    extras = [[name] for name in dict.fromkeys(intermediates)]
    extras.append([f"{name} * 2" for name in dict.fromkeys(intermediates)])
    # Adding an input's element keeps the second reader from being folded into a constant.
    extras.append([f"{name} + {x}.flatten()[0]" for name in weights for x in inputs[:1]])
    for extra in filter(None, extras):
        ending = ast.parse(f"return {ast.unparse(last.value)}, {', '.join(extra)}")
        yield Variant([*steps, *ending.body], is_base=False)


def _reads_tensor(value: ast.expr, steps: Statements) -> bool:
    """Whether an expression is more than arithmetic on Python numbers."""
    return any(isinstance(node, ast.Call | ast.Attribute) for node in ast.walk(value)) or any(
        _reads_tensor(step.value, steps[:index])
        for index, step in enumerate(steps)
        if isinstance(step, ast.Assign) and _names(step.targets[0]) & _names(value)
    )


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}

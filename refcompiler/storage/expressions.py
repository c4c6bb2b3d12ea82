"""Symbolic sizes as JSON trees. SymPy's own parsers evaluate their text, so they are not used."""

import math
import re
from typing import Any

import sympy

from refcompiler.options import limits
from refcompiler.torch_compat import sympy_functions

_SYMPY = """
    Abs Add And Equality GreaterThan LessThan Mul Not Or Pow StrictGreaterThan StrictLessThan
    Unequality ceiling floor
"""
_TORCH = """
    CeilDiv CeilToInt CleanDiv FloatPow FloatTrueDiv FloorDiv FloorToInt IntTrueDiv Max Min Mod
    OpaqueUnaryFn_sqrt PowByNatural PythonMod RoundToInt ToFloat TruncToInt
"""
_FUNCTIONS = {name: getattr(sympy, name) for name in _SYMPY.split()}
_FUNCTIONS |= {name: getattr(sympy_functions, name) for name in _TORCH.split()}
# The most bits that evaluating a power may need. Without a limit, nested powers could hang a load.
_MAX_BITS = 1 << 14


def symbol(name: str) -> sympy.Symbol:
    if not re.fullmatch(r"[su]\d{1,20}", name, re.ASCII):
        raise ValueError(f"{name!r} is not the name of a size")
    if name.startswith("u"):  # PyTorch's prefix for a count, which may be 0
        return sympy.Symbol(name, integer=True)
    return sympy.Symbol(name, integer=True, positive=True)


def encode(size: sympy.Basic) -> Any:
    tree = _encode(size)
    _bits(tree, 0)  # refuse to write what `decode` would reject
    return tree


def _encode(size: sympy.Basic) -> Any:
    if size.is_Integer:
        return int(size)
    if size.is_Float:
        return float(size)
    if size.is_Symbol:
        return symbol(size.name).name
    if size in (sympy.true, sympy.false):
        return bool(size)
    if size.is_Rational:
        return ["Mul", size.p, ["Pow", size.q, -1]]
    return [type(size).__name__, *map(_encode, size.args)]


def decode(tree: Any) -> sympy.Basic:
    _bits(tree, 0)
    return _decode(tree)


def _decode(tree: Any) -> sympy.Basic:
    if isinstance(tree, list):
        return _FUNCTIONS[tree[0]](*map(_decode, tree[1:]))
    return symbol(tree) if isinstance(tree, str) else sympy.sympify(tree, strict=True)


def _bits(tree: Any, depth: int) -> float:
    """Validate a tree, and return an upper bound on the bits that its value needs."""
    limits.check(depth, limits.MAX_NESTING, "a size's depth of nesting")
    if not isinstance(tree, list):
        if not isinstance(tree, str) and not (isinstance(tree, int | float) and abs(tree) < 2**64):
            raise ValueError(f"{tree!r} is not a size")
        return 64
    name, *parts = tree
    if name not in _FUNCTIONS:
        raise ValueError(f"a size uses {name!r}, which the format does not have")
    bits = sum(_bits(part, depth + 1) for part in parts)
    if name in ("Pow", "FloatPow", "PowByNatural"):
        if isinstance(parts[1], list | str):
            raise ValueError("a size has a variable exponent, which the format does not have")
        bits *= max(1, abs(parts[1]))
        limits.check(math.ceil(bits), _MAX_BITS, "the count of bits that a size could take")
    return bits

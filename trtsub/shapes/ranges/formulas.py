"""Names of dimensions that are arithmetic on others, such as `past + sequence` or `2*s0`."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

_OPERATORS: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.true_divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
}
# As SymPy spells them, whose expressions PyTorch's and ONNX Runtime's exporters write.
_FUNCTIONS: dict[str, Any] = {
    "floor": lambda values: np.floor(values[0]),
    "ceiling": lambda values: np.ceil(values[0]),
    "min": lambda values: reduce(np.minimum, values),
    "max": lambda values: reduce(np.maximum, values),
}
_LONGEST = 400


@dataclass(frozen=True)
class Formula:
    text: str
    names: tuple[str, ...]

    @staticmethod
    def parse(text: str) -> "Formula | None":
        if len(text) > _LONGEST:
            return None
        names = _Names()
        try:
            tree = ast.parse(text.strip(), mode="eval").body
            with np.errstate(all="ignore"):
                _value(tree, names)
        except (SyntaxError, ValueError):
            return None
        return Formula(ast.unparse(tree), tuple(names))

    def at(self, sizes: Mapping[str, Any]) -> Any:
        """Rounded down. Each size is a number, or an array with one for each request."""
        with np.errstate(all="ignore"):
            return np.floor(_value(ast.parse(self.text, mode="eval").body, sizes))

    def replacing(self, formulas: Mapping[str, "Formula"]) -> "Formula":
        """This formula, with each name in `formulas` replaced by its own formula."""

        class Writer(ast.NodeTransformer):
            def visit_Name(self, node: ast.Name) -> ast.expr:
                inner = formulas.get(node.id)
                return ast.parse(inner.text, mode="eval").body if inner else node

        names = (n for e in self.names for n in (formulas[e].names if e in formulas else [e]))
        return Formula(ast.unparse(Writer().visit(ast.parse(self.text))), (*dict.fromkeys(names),))


class _Names(dict[str, float]):
    """Notes the names that are asked for."""

    def __missing__(self, name: str) -> float:
        return self.setdefault(name, 1.0)


def _value(node: ast.expr, sizes: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value=int(number)) if number < 2**63:
            return float(number)
        case ast.Name(id=name):
            return np.asarray(sizes[name], float)
        case ast.UnaryOp(op=ast.USub()):
            return -_value(node.operand, sizes)
        case ast.BinOp() if type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](_value(node.left, sizes), _value(node.right, sizes))
        case ast.Call(func=ast.Name(id=name), args=[_, *_]) if name.lower() in _FUNCTIONS:
            return _FUNCTIONS[name.lower()]([_value(each, sizes) for each in node.args])
    raise ValueError("not arithmetic")

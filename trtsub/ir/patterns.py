"""Matches nodes against the op types and name globs that users type."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from trtsub.errors import suggestion

if TYPE_CHECKING:
    # The checks use globs too, and must not wait for onnx to load.
    from trtsub.ir.index import Node


def matching_glob(name: str, globs: Iterable[str]) -> str | None:
    # A name with brackets, pasted from the report, is no valid glob for itself.
    return next((glob for glob in globs if name == glob or fnmatchcase(name, glob)), None)


def names_op(ops: Iterable[str], node: "Node") -> bool:
    return any(op.casefold() in (node.op.casefold(), node.qualified_op.casefold()) for op in ops)


def unmatched_ops(option: str, ops: Iterable[str], nodes: Sequence["Node"]) -> list[str]:
    return [
        f"{option} lists '{op}', which no node of the model is."
        + suggestion(op, {node.op for node in nodes})
        for op in ops
        if not any(names_op([op], node) for node in nodes)
    ]


def unmatched_globs(option: str, globs: Iterable[str], names: Sequence[str]) -> list[str]:
    return [
        f"{option} has '{glob}', which matches no name in the model.{suggestion(glob, names)}"
        for glob in globs
        if not any(matching_glob(name, [glob]) for name in names)
    ]

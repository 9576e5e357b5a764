"""What a tensor has to do with a selection."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from trtsub.ir.index import Graph
from trtsub.shapes.ranges.derive import Ranges


@dataclass(frozen=True)
class Rows:
    """One slice along `axis` for each selected element. No slice depends on a later one."""

    mask: Hashable
    axis: int
    # Its length is not the count, but more rows would still only add to its end.
    is_flattened: bool = False
    # Whether all its values are their row's number, or the first along the last axis is.
    is_numbered: bool = False
    leads_with_number: bool = False


@dataclass(frozen=True)
class RowCount:
    """A list of sizes. For each, the mask whose count it is, or None."""

    masks: tuple[Hashable | None, ...]


@dataclass(frozen=True)
class Same:
    """A tensor that is computed from a selection, but does not depend on which rows it has."""


Role = Rows | RowCount | Same


class Mixes(Exception):
    """Padding the selection with more rows might change this node's result for the real ones."""


@dataclass(frozen=True)
class Facts:
    graph: Graph
    ranges: Ranges
    roles: Mapping[str, Role]

    def rows(self, name: str) -> Rows | None:
        role = self.roles.get(name)
        return role if isinstance(role, Rows) else None

    def counts(self, name: str) -> RowCount | None:
        role = self.roles.get(name)
        return role if isinstance(role, RowCount) else None

    def is_plain(self, *names: str) -> bool:
        return not any(self.rows(name) or self.counts(name) for name in names)

    def rank(self, name: str) -> int:
        for tensor in self.graph.tensor(name), self.ranges.typical(name):
            if tensor.rank is not None:
                return tensor.rank
        raise Mixes

    def fixed(self, name: str, axis: int) -> int | None:
        """A dimension, if it is the same throughout the range."""
        if (shape := self.graph.tensor(name).shape) and shape[axis] is not None:
            return shape[axis]
        points = self.ranges.shape(name)
        return points[0][axis] if points and points[0][axis] == points[2][axis] else None

    def is_spread(self, name: str, axis: int) -> bool:
        """Whether it is broadcast along that axis, which counts from the end."""
        return -axis > self.rank(name) or self.fixed(name, axis) == 1

    def settled(self, name: str) -> list[int | None]:
        """Each value of a list of sizes, if it is the same throughout the range."""
        if (value := self.graph.constant(name)) is not None:
            return list(value.ravel().tolist())
        if points := self.ranges.values(name):
            return [low if low == high else None for low, _, high in zip(*points, strict=True)]
        if self.rank(name) > 1 or (length := self.rank(name) == 0 or self.fixed(name, 0)) is None:
            raise Mixes
        return [None] * length

    def integers(self, name: str) -> list[int]:
        values = self.settled(name)
        if None in values:
            raise Mixes
        return values  # type: ignore[return-value]

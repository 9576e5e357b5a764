"""What the compile has learned so far. It only grows, so the compile ends."""

from dataclasses import dataclass, fields

from trtsub.partition.refusals import Placement
from trtsub.precision.concessions import Concessions


@dataclass(frozen=True)
class Decisions(Placement, Concessions):
    def __bool__(self) -> bool:
        return any(getattr(self, each.name) for each in fields(self))

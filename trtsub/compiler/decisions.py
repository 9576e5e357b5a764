"""What the compile has learned so far. It only grows, so the compile ends."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from trtsub.partition.refusals import Placement, Refusal
from trtsub.partition.segments import Segment
from trtsub.precision.overrides import Overrides


@dataclass(frozen=True)
class Decisions(Placement, Overrides):
    @staticmethod
    def overriding(overrides: Overrides) -> "Decisions":
        return Decisions(**vars(overrides))

    @staticmethod
    def demoting(engines: Mapping[Segment, Refusal]) -> "Decisions":
        """Sends all the nodes of these engines to the CPU."""
        return Decisions(
            demoted={unit.node.name: why for each, why in engines.items() for unit in each.units}
        )

    def __bool__(self) -> bool:
        return any(getattr(self, each.name) for each in fields(self))

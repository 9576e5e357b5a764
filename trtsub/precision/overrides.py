from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Self

from trtsub.errors import listing
from trtsub.options.precision import NumberFormat


@dataclass(frozen=True)
class Overrides:
    """Where the engines do without the tuning, or the precision, that was asked for."""

    # The layers that the accuracy guard took out of 8 bits, and those that it raised to fp32.
    unquantized: frozenset[str] = frozenset()
    raised: frozenset[str] = frozenset()
    # The layers whose weights it raised from 4 bits to 8.
    in_8_bits: frozenset[str] = frozenset()
    # Whether it has asked for sums in fp32 in the layers that stay in 16 bits.
    has_fp32_sums: bool = False
    # By a format and a node: why that node cannot have it.
    too_narrow: Mapping[tuple[NumberFormat, str], str] = field(default_factory=dict)
    # By a rewrite's name and a node: why that node's engine does without the rewrite.
    undone: Mapping[tuple[str, str], str] = field(default_factory=dict)
    # By a node: why its engine has no rewrite and no lower precision at all.
    plain_engines: Mapping[str, str] = field(default_factory=dict)

    @property
    def widened(self) -> frozenset[str]:
        """The layers that the accuracy guard has given a wider format of any kind."""
        return self.raised | self.unquantized | self.in_8_bits

    def __or__(self, other: "Overrides") -> Self:
        names = (each.name for each in fields(other))
        return replace(self, **{n: getattr(self, n) | getattr(other, n) for n in names})

    def warnings(self, floats: NumberFormat) -> list[str]:
        """A warning for each override. `floats` is the format of what is not quantized."""
        nodes = defaultdict(list)
        for (precision, name), why in self.too_narrow.items():
            nodes[precision, why].append(f"'{name}'")
        return [
            *(
                f"{listing(names, 5)} must stay in {'fp32' if precision == floats else floats}, "
                f"because {precision} fails: {why}"
                for (precision, why), names in nodes.items()
            ),
            *(
                f"The rewrite {rewrite} is undone in the engine that starts at '{node}': {why}"
                for (rewrite, node), why in self.undone.items()
            ),
            *(
                f"The engine that starts at '{node}' is neither tuned nor lowered: {why}"
                for node, why in self.plain_engines.items()
            ),
        ]

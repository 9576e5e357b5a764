"""The error that offers flags, for a model whose dynamic inputs have no ranges."""

import os
import shlex
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from trtsub.errors import OptionError, listing
from trtsub.ir.patterns import matching_glob
from trtsub.requests.feeds import Port
from trtsub.shapes.ranges.formulas import Formula
from trtsub.shapes.ranges.input_ranges import Given, Range
from trtsub.shapes.ranges.proposals.by_name import guesses_by_name
from trtsub.shapes.ranges.proposals.proposer import propose


def ask_for_ranges(
    missing: Sequence[str], ports: Sequence[Port], given: Given, fault_in: Callable[[Given], str]
) -> OptionError:
    """`fault_in` names a node that the min, opt or max of those ranges does not fit."""
    lacking = [port for port in ports if port.name in missing]
    guesses = guesses_by_name(lacking, ports, given)
    proposal = propose(guesses, lambda guess: fault_in(given.overridden_by(guess)))
    assert proposal
    verb = "has" if len(missing) == 1 else "have"
    caveat = f"\nThey need editing: {proposal.fault}." if proposal.fault else ""
    return OptionError(
        f"Input {listing(map(repr, missing), 3)} {verb} dynamic dimensions, and no range. Give "
        "--samples, or edit the sizes in these flags (dims= and shapes= in Python):\n  "
        f"{_flags(proposal.ranges, ports)}{caveat}"
    )


def _globbed(shapes: Mapping[str, Range], ports: Sequence[Port]) -> dict[str, Range]:
    alike = defaultdict(list)
    for name, each in shapes.items():
        alike[each.points].append(name)
    found: dict[str, Range] = {}
    for names in alike.values():
        glob = f"{os.path.commonprefix(names)}*"  # noqa: RUF071
        matched = [port.name for port in ports if matching_glob(port.name, [glob])]
        keys = [glob] if len(names) > 2 and matched == names else names
        found |= dict.fromkeys(keys, shapes[names[0]])
    return found


def _flags(offer: Given, ports: Sequence[Port]) -> str:
    flags = []
    for name, each in offer.dims.items():
        if isinstance(each, Formula):
            text = each.text.replace(" ", "")
        else:
            text = ":".join(map(str, each if each[0] < each[2] else each[:1]))
        flags.append(f"--dim {shlex.quote(f'{name}={text}')}")
    globbed = _globbed(offer.shapes, ports)
    for point, label in enumerate(("min", "opt", "max") if offer.shapes else ()):
        shapes = (f"{n}:{'x'.join(map(str, e.points[point]))}" for n, e in globbed.items())
        flags.append(f"--{label}-shapes '{','.join(shapes)}'")
    return " ".join(flags)

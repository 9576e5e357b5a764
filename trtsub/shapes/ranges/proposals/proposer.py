"""Searches guesses at a model's ranges for the first that the model takes."""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from trtsub.shapes.ranges.input_ranges import Given

_MOST_TRIES = 12


class Proposal(NamedTuple):
    ranges: Given
    # Why the model does not take them, or "" if it does.
    fault: str


def propose(guesses: Iterable[Given], fault_in: Callable[[Given], str]) -> Proposal | None:
    """If the model takes none of the guesses, the proposal is the first, with its fault."""
    refused: list[Proposal] = []
    for guess in itertools.islice(guesses, _MOST_TRIES):
        if all(guess != each.ranges for each in refused):
            if not (proposal := Proposal(guess, fault_in(guess))).fault:
                return proposal
            refused.append(proposal)
    return next(iter(refused), None)

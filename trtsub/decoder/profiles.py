"""The ranges that `context` gives a decoder: for one token, a first prompt and a later turn."""

from collections.abc import Callable
from dataclasses import replace

from trtsub.decoder.detect import Decoder
from trtsub.errors import OptionError
from trtsub.shapes.ranges.dimensions import MinOptMax
from trtsub.shapes.ranges.input_ranges import Given, Range

# The new tokens of a conversation's later turn, which follow a cache.
_USUAL_TURN = 32


def context_profiles(
    decoder: Decoder, given: Given, fault_in: Callable[[Given], str]
) -> dict[str, Given]:
    """`given` has the ranges of the other inputs. `fault_in` says why the model refuses ranges."""

    def profiles(longest_turn: int) -> dict[str, Given]:
        spans = _spans(decoder, min(longest_turn, decoder.lengths["new"][2]))
        return {
            label: replace(given, shapes={**_shapes(decoder, *span), **given.shapes})
            for label, span in spans.items()
        }

    if named := sorted(given.shapes.keys() & decoder.entry.axes.keys()):
        raise OptionError(
            f"context decides the shapes of '{named[0]}', so leave it out of shapes. dims can "
            "still give a batch."
        )
    wanted = profiles(decoder.entry.context - 1)
    # A profile's max has both its longest turn and its longest past. A model with a table of
    # positions does not take that.
    if "turn" in wanted and fault_in(wanted["turn"]):
        return profiles(decoder.entry.context // 2)
    return wanted


def _spans(decoder: Decoder, longest_turn: int) -> dict[str, tuple[MinOptMax, MinOptMax]]:
    """For each profile, the range of the new tokens and that of the past."""
    last, (_, usual, most) = decoder.entry.context - 1, decoder.lengths["new"]
    turn = min(_USUAL_TURN, longest_turn)
    before = last if longest_turn == last else decoder.entry.context - longest_turn
    spans = {"decode": ((1, 1, 1), (0, last, last))}
    if most > 1:
        spans["prompt"] = (1, usual, most), (0, 0, 0)
        spans["turn"] = (1, turn, longest_turn), (0, min(usual, before, last + 1 - turn), before)
    return spans


def _shapes(decoder: Decoder, new: MinOptMax, past: MinOptMax) -> dict[str, Range]:
    total = new[0] + past[0], new[1] + past[1], new[2] + past[2]
    lengths = {**decoder.lengths, "new": new, "past": past, "total": total}
    return {
        name: Range(
            tuple(
                tuple(each if isinstance(each, int) else lengths[each][point] for each in axes)
                for point in range(3)
            ),
            "context",
        )
        for name, axes in decoder.entry.axes.items()
    }

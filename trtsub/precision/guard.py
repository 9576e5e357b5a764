"""The accuracy guard: raises nodes until the error on the samples is within the tolerance."""

import logging
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial

from trtsub.graph.index import Graph
from trtsub.partition.segments import Program, Segment
from trtsub.precision.concessions import Concessions
from trtsub.precision.lowering import Lowering
from trtsub.precision.search import fewest_to_raise, shares_of_the_error
from trtsub.tuning.attention import attention_products

Form = Callable[[Segment], Graph]
# The error on each of some samples, as a multiple of the tolerance, with the engines in a form.
Measure = Callable[[Form, Collection[int]], list[float]]
# Layers are ranked on the samples with the largest errors, because each takes a run of its own.
_RANKING_SAMPLES = 2
# An overflow makes the error infinite, which could not be ranked.
_HOPELESS = 1e6
_Layers = frozenset[str]
_log = logging.getLogger("trtsub")


def to_raise(
    program: Program,
    concessions: Concessions,
    lowering: Lowering,
    errors: Sequence[float],
    measure: Measure,
    simulate: Measure,
    aim: float,
) -> Concessions:
    """The engines as they stand have these `errors`, of which one is above 1.

    It brings them down to `aim`, or as near to that as raising can. It follows only the samples
    that are above the aim, so the caller must check all of them again.
    """
    by_error = sorted(range(len(errors)), key=lambda n: -errors[n])
    followed = [n for n in by_error if errors[n] > aim]

    @cache
    def worst(raised: _Layers, unquantized: _Layers) -> float:
        if not (raised or unquantized):
            return max(errors)
        _log.info("Checking the accuracy, with %d nodes raised", len(raised | unquantized))
        more = concessions | Concessions(unquantized, raised)
        return max(measure(lambda segment: lowering.graph(segment, more), followed))

    def ranked(layers: Sequence[str], alone: Callable[..., Graph]) -> dict[str, float]:
        _log.info("Ranking %d layers by the error that they cause", len(layers))

        def caused_by(group: Sequence[str]) -> float:
            found = simulate(partial(alone, frozenset(group)), followed[:_RANKING_SAMPLES])
            return sum(min(error, _HOPELESS) ** 2 for error in found)

        return shares_of_the_error(layers, caused_by)

    narrow, quantized = (
        [name for engine in program.engines for name in layers(engine, concessions)]
        for layers in (lowering.narrow_layers, lowering.quantized_layers)
    )
    raised = unquantized = frozenset[str]()
    all_quantized = frozenset(quantized)
    # 16 bits must meet the tolerance first. What is left of it goes to the 8-bit layers.
    if worst(raised, all_quantized) > 1:
        # Attention fuses only in 16 bits, so it is raised only if nothing else will do.
        fused = {name for each in program.engines for name in attention_products(each.converted)}
        if worst(frozenset(narrow) - fused, all_quantized) <= 1:
            narrow = [name for name in narrow if name not in fused]
        if (least := worst(frozenset(narrow), all_quantized)) > 1:
            raise Unreachable(least)
        caused, aim = ranked(narrow, lowering.with_only_narrow), max(aim, least)
        raised = fewest_to_raise(caused, lambda some: worst(some, all_quantized) <= aim)
    if worst(raised, unquantized) > 1:
        caused = ranked([n for n in quantized if n not in raised], lowering.with_only_quantized)
        aim = max(aim, worst(raised, all_quantized))
        unquantized = fewest_to_raise(caused, lambda some: worst(raised, some) <= aim)
    return Concessions(unquantized, raised)


class Unreachable(Exception):
    """With no node in a lower precision, the error is still this multiple of the tolerance."""

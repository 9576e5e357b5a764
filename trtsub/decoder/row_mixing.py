"""Finds out whether one row of a decoder's batch changes the answer of another."""

from collections.abc import Sequence

import numpy as np

from trtsub.backends.cpu import Cpu
from trtsub.decoder.conversations import made_up_step
from trtsub.decoder.detect import Decoder
from trtsub.errors import Error
from trtsub.ir.evaluating import evaluate
from trtsub.ir.index import Graph
from trtsub.output_error import Measure
from trtsub.requests.feeds import Port
from trtsub.values import Feed

# With the same shapes the same kernels run, so a row's own result hardly moves at all.
_UNCHANGED = Measure(1e-5, atol=1e-7)
# With another batch other kernels run, and a last bit may round a quantized value the other way.
_ALIKE = Measure(0.1)


def rows_mix(graph: Graph, ports: Sequence[Port], decoder: Decoder, cpu: Cpu) -> bool | None:
    """None if the bundle takes no batch, or if no made-up step shows it."""
    entry = decoder.entry
    has_rows = all("batch" in entry.axes.get(port.name, []) for port in ports)
    if decoder.lengths["batch"][2] < 2 or entry.held or not has_rows:
        return None
    random, past = np.random.default_rng(0), min(3, entry.context - 1)
    one, *others = (made_up_step(entry, ports, random, 1, new=1, past=past) for _ in range(4))

    def joined(*rows: Feed) -> Feed:
        axes = {name: entry.axes[name].index("batch") for name in one}
        return {name: np.concatenate([each[name] for each in rows], axes[name]) for name in one}

    feeds = [one, joined(one, one, one), *(joined(each, one, each) for each in others)]
    try:
        alone, same, *beside = evaluate(cpu, graph, feeds)
    except Error:
        return None
    for name, own in alone.items():
        if any(np.shape(each[name]) != (3, *np.shape(own)[1:]) for each in (same, *beside)):
            return True
        middle = same[name][1:2]
        pairs = (_ALIKE, own), *((_UNCHANGED, each[name][1:2]) for each in beside)
        if any(measure.error(row, middle) > measure.tolerance for measure, row in pairs):
            return True
    return False

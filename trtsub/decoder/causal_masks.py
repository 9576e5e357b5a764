"""Tells whether a decoder's mask is the plain causal one, so that lengths can replace it."""

from collections.abc import Mapping

import numpy as np

from trtsub.backends.cpu import Cpu
from trtsub.decoder.detect import GROUP_QUERY, Decoder
from trtsub.decoder.fuse_attention import HIDES
from trtsub.errors import Error
from trtsub.ir.evaluating import evaluate
from trtsub.ir.index import Graph, free_tensors, live_nodes

# Windows and chunks show at the end of the context, so a longer prompt would tell no more.
_LONGEST_TRIED = 512
# A mask has a value for each new token and each token of the context.
_MOST_VALUES = 1 << 23


def causal_unless_padded(
    mask: str, graph: Graph, decoder: Decoder, lengths: Mapping[str, str], cpu: Cpu
) -> list[str] | None:
    """The inputs that must be all ones for the mask to be causal. None if that is not enough.

    `lengths` names the graph's tensor for each length of a step.
    """
    nodes, entry = live_nodes(graph.nodes, [mask]), decoder.entry
    inputs = [name for name in free_tensors(nodes) if not graph.is_constant(name)]
    paddings = [name for name in inputs if name not in lengths.values()]
    # Only a batch has a use for padding, and a padded request would then run on the CPU.
    # GroupQueryAttention's later steps run there anyway once it is padded.
    is_grouped = all(each.node.qualified_op == GROUP_QUERY for each in decoder.caches)
    is_batched = decoder.lengths["batch"][2] > 1 and not is_grouped
    if any(is_batched or entry.axes[name][1:] != ["total"] for name in paddings):
        return None
    longest = min(decoder.lengths["new"][2], _LONGEST_TRIED, entry.context - 1)
    longest = min(longest, max(2, _MOST_VALUES // entry.context))
    batch, steps = decoder.lengths["batch"][0], []
    for new in 1, min(3, longest), longest:
        steps += [(new, 0), (new, entry.context - new)]
    feeds = (
        {name: np.ones((batch, past + new), graph.tensor(name).dtype) for name in paddings}
        | {
            lengths[length]: np.array([size])
            for length, size in {"batch": batch, "new": new, "past": past, "source": 1}.items()
            if lengths[length] in inputs
        }
        for new, past in steps
    )
    try:
        found = evaluate(cpu, graph.part(nodes, inputs, [mask]), feeds)
        for (new, past), outputs in zip(steps, found, strict=True):
            is_seen, bias = np.tri(new, past + new, past, bool), outputs[mask]
            if not np.where(is_seen, bias == 0, bias <= HIDES).all():
                return None
    except Error:
        return None
    return paddings

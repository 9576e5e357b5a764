"""Sums or maxima over many runs of a tensor's rows, in work that grows with the rows and the runs.

The rows are combined in pairs, those in pairs again, and so on. Any run then consists of at most
two blocks from each of those levels. A difference of running sums would be quicker, but it loses
the precision of a small sum after a large one, and one NaN would spoil all later runs.
"""

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.surgery import Decline, Operand, Rewrite

# Rows are counted in float32, in which backends divide exactly.
MOST_ROWS = 2**24


def reduced_runs(
    graph: Rewrite,
    rows: gs.Tensor,
    bounds: tuple[gs.Tensor, gs.Tensor],
    most_rows: int,
    neutral: np.floating,
) -> gs.Tensor:
    """`rows` is a matrix, and each bound is [runs, 1]. The result has a row for each run.

    `neutral` is the result of an empty run: 0 for sums, and -inf for maxima.
    """
    if most_rows >= MOST_ROWS:
        raise Decline(f"it covers runs of fewer than {MOST_ROWS} rows")
    op, pairwise = graph.op, "Add" if neutral == 0 else "Max"
    # Two neutral rows after each level leave the next one never empty, which backends mishandle.
    levels = [op("Pad", rows, [0, 0, 2, 0], neutral)]
    for _ in range(max(1, most_rows).bit_length() - 1):
        halves = (op("Slice", levels[-1], [a], [b], [0], [2]) for a, b in ((0, -1), (1, MOST_ROWS)))
        levels.append(op("Pad", op(pairwise, *halves), [0, 0, 2, 0], neutral))
    lengths = [op("Shape", each, end=1) for each in levels]
    firsts: list[Operand] = [[0]]
    for length in lengths[:-1]:
        firsts.append(op("Add", length, firsts[-1]))
    first_rows, nothing = op("Concat", *firsts, axis=0), op("Sub", lengths[0], [1])

    half, one = np.float32(0.5), np.float32(1)
    with graph.in_fp32():
        # The whole blocks of each level that lie inside each run, as [runs, levels].
        shares = half ** np.arange(len(levels), dtype=np.float32)
        start, end = (op("Mul", graph.cast(each, np.float32), shares) for each in bounds)
        start, end = op("Ceil", start), op("Floor", end)
        picks = []
        # A block at an odd edge has no partner inside the run, so no higher level holds it.
        for edge, block in (start, start), (end, op("Sub", end, one)):
            is_odd = op("Less", op("Floor", halved := op("Mul", edge, half)), halved)
            is_taken = op("And", is_odd, op("Less", start, end))
            row = op("Add", graph.cast(block, np.int64), first_rows)
            picks.append(op("Where", is_taken, row, nothing))
    blocks = graph.rows_in_range(op("Concat", *levels, axis=0), op("Concat", *picks, axis=1))
    return op("ReduceSum" if neutral == 0 else "ReduceMax", blocks, [1], keepdims=0)

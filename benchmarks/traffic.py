"""Estimates the bytes that an engine's kernels move, from the operands that TensorRT-RTX lists.

Each operand counts once, as if no cache of the GPU held it. So it ranks forms, and is no time. The
shapes are pinned, since the builder lists no size that varies.
"""

import math
import re
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from trtsub.backends import BACKENDS
from trtsub.backends.protocol import BuildSettings, Job
from trtsub.backends.tensorrt.library import load_library

_OPERAND = re.compile(
    r"Name: (\S+), (?:Location: \w+, )?Dimensions: \[([^]]*)\], (?:Strides: \[([^]]*)\])?[^}]*?"
    r"Datatype: (\w+)"
)
_BITS = {"Half": 16, "BFloat16": 16, "Float": 32, "Bool": 8}


@dataclass(frozen=True)
class Traffic:
    moved: float
    # The parts of that which are weights, and which are caches that attention reads.
    weights: float
    caches: float


@cache
def _builder():
    return BACKENDS["tensorrt-rtx"].builder(BuildSettings(("sm89",)))


def traffic(source, shapes, values=None, caches=()):
    """`source` is an ONNX file. `caches` names the tensors that the engine extends in place."""
    shapes, values = (
        {n: (tuple(e),) * 3 for n, e in each.items()} for each in (shapes, values or {})
    )
    with tempfile.TemporaryDirectory() as folder:
        job = Job(source.read_bytes(), source.parent, shapes, values, Path(folder, "plan"))
        outcome = _builder().attempt(job)
    if outcome.failure:
        raise RuntimeError(outcome.failure)
    launched = {each.name for each in outcome.kernels.launches}
    table = [e for e in load_library("tensorrt_rtx").engine_facts if e.startswith("Layers:")][-1]
    totals, written = Counter(), Counter()
    for line in table.split("\nName: ")[1:]:
        if (name := line.partition(", LayerType: ")[0]) in launched:
            totals += _of_a_kernel(name, line, caches, written)
    return Traffic(totals.total(), totals["weights"], totals["caches"])


def of_an_engine(bundle, segment):
    """At the opt shapes of its first profile. `segment` is from a report."""
    engine = segment["engine"]
    ranges = next(iter(engine["profiles"].values()), engine)
    shapes, values = ({n: e[1] for n, e in ranges[key].items()} for key in ("shapes", "values"))
    caches = engine["cache"]["caches"] if engine["cache"] else {}
    return traffic(bundle / segment["source"], shapes, values, {*caches, *caches.values()})


def _of_a_kernel(name, line, caches, written):
    before, _, rest = line.partition(", Outputs: [")
    inputs, _, constants = before.partition(", Constants: [")
    reads, weights, writes = map(_sizes, (inputs, constants, rest.partition(", TacticName")[0]))
    written.update(writes)
    # Several views of one tensor read no more than was written to it.
    reads = {each: min(size, written[each] or size) for each, size in reads.items()}
    own = sum(size for each, size in (*reads.items(), *writes.items()) if each not in caches)
    if "Gath" in name and "Fc" not in name:
        # A lookup reads only the rows that it writes, and each table's rows go to one result.
        weights = {
            each: min(size, max(writes.values(), default=0)) for each, size in weights.items()
        }
    # An update writes only the new rows, which count as its input.
    cached = 0 if "Scat" in name else sum(size for each, size in reads.items() if each in caches)
    return Counter(activations=own, weights=sum(weights.values()), caches=cached)


def _sizes(operands):
    sizes = Counter()
    for name, dims, strides, kind in set(_OPERAND.findall(operands)):
        dims, strides = ([int(n) for n in each.split(",") if n] for each in (dims, strides or dims))
        bits = _BITS.get(kind) or int(re.search(r"\d+", kind)[0])
        sizes[name] += (
            math.prod(abs(n) for n, step in zip(dims, strides, strict=False) if step) * bits / 8
        )
    return sizes

from dataclasses import dataclass

import onnx

from trtsub.backends.cpu import Cpu
from trtsub.decoder.detect import Decoder
from trtsub.ir.index import Graph, Node
from trtsub.options.precision import Precision
from trtsub.requests.feeds import Port
from trtsub.shapes.inference.operators import Operators
from trtsub.shapes.ranges.derive import Ranges
from trtsub.shapes.ranges.samples import Samples


@dataclass(frozen=True)
class Prepared:
    """All that is known of a model before any node is placed."""

    # The model as it was given, with its weights in the store.
    model: onnx.ModelProto
    # What holds for every request, which is all that a CPU segment may assume.
    graph: Graph
    # The same, with the ranks that hold within the ranges. Converters add to this, for the engines.
    ranked: Graph
    ranges: Ranges
    samples: Samples
    inputs: list[Port]
    outputs: list[Port]
    defaults: list[Port]
    operators: Operators
    cpu: Cpu
    # Nodes that break their schema. ONNX Runtime runs some, unless it can see their shapes.
    lenient: frozenset[Node]
    # The ops that ONNX Runtime lacks, for which a converter's nodes stand.
    replaced: frozenset[str]
    # What most of its layers compute in, as it was given.
    own_precision: Precision
    # With the option `context`.
    decoder: Decoder | None
    # For the report, where the model itself had to be changed.
    warnings: tuple[str, ...] = ()

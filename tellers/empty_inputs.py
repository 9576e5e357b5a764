from dataclasses import dataclass

from trtsub.ir.index import Graph, Node
from trtsub.shapes.ranges.derive import Ranges
from trtsub.tellers.base import Teller, Verdict


@dataclass(frozen=True)
class EmptyInputTeller(Teller):
    """Refuses a convolution that may get nothing but its own padding.

    OpenVINO 2026.5 then leaves the output unwritten. What TensorRT does is untested.
    """

    ranges: Ranges

    def tell(self, node: Node, graph: Graph) -> Verdict:
        if node.qualified_op == "Conv":
            data, result = (self.ranges.shape(name) for name in (node.inputs[0], node.outputs[0]))
            if data and result and 0 in data[0][2:] and min(result[0][2:]) > 0:
                return Verdict.refuse(
                    f"its input may have the shape {list(data[0])}, so that it convolves only pads",
                    "a range in which no spatial size is 0 passes",
                )
        return Verdict.accept()

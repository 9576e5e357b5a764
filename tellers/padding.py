from dataclasses import dataclass

from trtsub.ir.index import Graph, Node
from trtsub.tellers.base import Teller, Verdict

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_POOLS = ("AveragePool", "LpPool", "MaxPool")


@dataclass(frozen=True)
class PaddingTeller(Teller):
    """Judges the pads and the spatial dimensions of convolutions and pools."""

    max_spatial_dims: int = 3
    uneven_pads: bool = True
    same_on_convolutions: bool = True

    def tell(self, node: Node, graph: Graph) -> Verdict:
        if node.qualified_op not in (*_CONVOLUTIONS, *_POOLS):
            return Verdict.accept()
        kernel, pads = node.attrs.get("kernel_shape", []), node.attrs.get("pads", [])
        spatial = len(kernel) or (graph.tensor(node.input(1)).rank or 2) - 2
        auto_pad = node.attrs.get("auto_pad", "NOTSET")
        if spatial > self.max_spatial_dims:
            return Verdict.refuse(
                f"it has {spatial} spatial dimensions, and at most {self.max_spatial_dims} pass"
            )
        if not self.uneven_pads and pads[:spatial] != pads[spatial:]:
            return Verdict.refuse(f"its begin and end pads differ, {pads}; equal ones pass")
        if node.op in _CONVOLUTIONS and "SAME" in auto_pad and not self.same_on_convolutions:
            return Verdict.refuse(f"it has auto_pad {auto_pad}; explicit pads pass")
        averages_nothing = (
            node.op == "AveragePool"
            and not node.attrs.get("count_include_pad")
            and any(pad >= size for pad, size in zip(pads, kernel * 2, strict=False))
        )
        if averages_nothing:
            return Verdict.refuse(f"its pads {pads} are not all smaller than its kernel {kernel}")
        return Verdict.accept()

"""Tellers say whether a node may go into an engine, and if not, why."""

from trtsub.ir.index import Graph, Node
from trtsub.tellers.base import Teller, Verdict
from trtsub.tellers.matrix_products import ColDimsTeller, MatMulRankTeller
from trtsub.tellers.op_type import OpTypeTeller
from trtsub.tellers.padding import PaddingTeller
from trtsub.tellers.skip_quant import SkipQuantTeller

__all__ = [
    "ColDimsTeller",
    "Graph",
    "MatMulRankTeller",
    "Node",
    "OpTypeTeller",
    "PaddingTeller",
    "SkipQuantTeller",
    "Teller",
    "Verdict",
]

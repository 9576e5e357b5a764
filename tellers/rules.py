"""The named rule sets."""

from trtsub.backends.protocol import Limits
from trtsub.ir.index import Graph, walk
from trtsub.ir.op_facts import QUANTIZERS
from trtsub.tellers.base import Teller
from trtsub.tellers.matrix_products import ColDimsTeller, MatMulRankTeller
from trtsub.tellers.op_type import OpTypeTeller
from trtsub.tellers.padding import PaddingTeller
from trtsub.tellers.paddle_ops import PaddleOps
from trtsub.tellers.tensor_type import TensorTypeTeller

RULES = ("default", "paddle")


def default_rules(limits: Limits) -> list[Teller]:
    """What any backend refuses beyond its limits. These hold under every rule set."""
    return [
        TensorTypeTeller(limits),
        PaddingTeller(limits.max_spatial_dims),
        MatMulRankTeller(max_rank=limits.max_rank),
        ColDimsTeller(most=limits.max_rank),
    ]


def paddle_rules(graph: Graph, generation: int) -> list[Teller]:
    """PaddlePaddle's limits, which date from TensorRT 6."""
    with_scales = any(node.op in QUANTIZERS for node in walk(graph.nodes))
    which = "for models with int8 scales" if with_scales else f"for TensorRT {generation}"
    return [
        OpTypeTeller(
            PaddleOps(generation, with_scales),
            f"this {{op}} is not on the paddle rules' list {which}; try rules=default",
        ),
        PaddingTeller(max_spatial_dims=2, uneven_pads=False, same_on_convolutions=False),
        MatMulRankTeller(min_rank=3),
        ColDimsTeller(least=1, most=2),
    ]

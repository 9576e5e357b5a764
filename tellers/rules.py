"""The named rule sets."""

from collections.abc import Callable

from trtsub.backends.protocol import Limits
from trtsub.graph.index import Graph, Node, walk
from trtsub.graph.op_facts import QUANTIZERS
from trtsub.tellers.base import Teller
from trtsub.tellers.col_dims import ColDimsTeller
from trtsub.tellers.matmul_rank import MatMulRankTeller
from trtsub.tellers.misreading import MisreadingTeller
from trtsub.tellers.narrow_integers import NarrowIntegerTeller
from trtsub.tellers.op_type import OpTypeTeller
from trtsub.tellers.padding import PaddingTeller
from trtsub.tellers.paddle_ops import PaddleOps
from trtsub.tellers.symmetric_quantization import SymmetricQuantizationTeller
from trtsub.tellers.tensor_type import TensorTypeTeller

RULES = ("default", "paddle")


def default_rules(backend: str, limits: Limits, parses: Callable[[Node], bool]) -> list[Teller]:
    """What the backend itself refuses. These hold under every rule set."""
    return [
        OpTypeTeller(
            lambda node, graph: parses(node), f"{backend} has no {{op}}; a converter could lower it"
        ),
        *([SymmetricQuantizationTeller()] if limits.signed_only else []),
        TensorTypeTeller(limits),
        MisreadingTeller(backend, limits.misread),
        *([NarrowIntegerTeller(backend)] if limits.narrow_integers else []),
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

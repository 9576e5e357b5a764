"""What a backend has the compiler do to a graph for its sake."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import onnx

from trtsub.converters.base import BaseConverter
from trtsub.tellers import Teller
from trtsub.tuning.editor import Tuning


@dataclass(frozen=True)
class Advice:
    """A warning for a model in which one of these ops has that precision, or is on the "cpu"."""

    ops: Collection[str]
    precision: str
    text: str
    # Whether it belongs at the head of the report.
    is_alert: bool = False


@dataclass(frozen=True, eq=False)
class CausalAttention:
    """A backend's op. It takes scaled queries, keys, values, two empty inputs, and lengths."""

    definition: onnx.FunctionProto
    attributes: Mapping[str, int | str]
    # The size of a head must be a multiple of this.
    depth_multiple: int


@dataclass(frozen=True)
class Rules:
    """What the compiler does to a graph for one backend's sake. Each list is applied in order."""

    tellers: Sequence[Teller] = ()
    converters: Sequence[BaseConverter] = ()
    rewrites: Sequence[Tuning] = ()
    # The precisions that the target cannot run, each with a sentence that says so.
    lacking: Mapping[str, str] = field(default_factory=dict)
    advice: Sequence[Advice] = ()
    # The most bits that trtsub gives the weights of an int8 layer.
    weight_bits: int = 8
    # Whether an activation that is never negative may be uint8.
    has_unsigned: bool = False
    # Whether the scale of a block of int4 weights may be negative.
    takes_negative_scales: bool = True
    # If an engine cannot use a size that it computes from data: why not, for the report.
    fixed_sizes: str = ""
    # Whether a decoder's cache has a fixed size in the engine. Otherwise the backend grows it.
    caches_need_room: bool = False
    # With this, a short sequence does not read all of that room.
    causal_attention: CausalAttention | None = None
    # For each op whose integers are exact only below some magnitude: that magnitude.
    integer_bounds: Mapping[str, int] = field(default_factory=dict)

"""What a backend has the compiler do to a graph for its sake."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import onnx

from trtsub.analysis.work import Typical
from trtsub.converters.base import BaseConverter
from trtsub.ir.index import Graph
from trtsub.options.precision import NumberFormat
from trtsub.passes.tuning.attention import AttentionPattern
from trtsub.passes.tuning.editor import Tuning
from trtsub.tellers import Teller


@dataclass(frozen=True)
class Advice:
    """A warning for a model in which one of these ops has that precision, or is on the "cpu".

    With no precision, `ops` names converters, and the warning is for a model that uses one.
    """

    ops: Collection[str]
    precision: str | None
    text: str
    # Whether it belongs at the head of the report.
    is_alert: bool = False


@dataclass(frozen=True, eq=False)
class OwnAttention:
    """A backend's op for attention on scaled queries, as two ONNX functions."""

    # It takes the queries, keys, values, and an additive mask.
    by_mask: onnx.FunctionProto
    mask_attributes: Mapping[str, int | str]
    # Causal attention. It takes the same three, two empty inputs, and each row's length in int32.
    by_lengths: onnx.FunctionProto
    lengths_attributes: Mapping[str, int | str]
    # For the second, the size of a head must be a multiple of this.
    depth_multiple: int
    # Gives an engine's ONNX the first op in place of the second. None if it has no lengths.
    with_masks: Callable[[onnx.ModelProto], onnx.ModelProto | None]
    # Whether the second op may be tried at all.
    takes_lengths: bool = True


@dataclass(frozen=True)
class Rules:
    """What the compiler does to a graph for one backend's sake. Each list is applied in order."""

    tellers: Sequence[Teller] = ()
    converters: Sequence[BaseConverter] = ()
    rewrites: Sequence[Tuning] = ()
    # The rewrites of a graph that has its casts to 16 bits already.
    rewrites_after_casting: Sequence[Tuning] = ()
    # One more of those, which has every layer sum in fp32. The accuracy guard may ask for it.
    fp32_sums: Tuning | None = None
    # The formats that the target cannot run, each with a sentence that says so.
    lacking: Mapping[NumberFormat, str] = field(default_factory=dict)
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
    caches_need_capacity: bool = False
    # For an attention that did not fuse: a sentence with the cause, or "" if none is known.
    why_unfused: Callable[[AttentionPattern, Graph, Typical], str] | None = None
    # Without it, attention on such a cache is ONNX's.
    own_attention: OwnAttention | None = None
    # The attributes that the backend's parser needs on that op of ONNX's.
    attention_attributes: Mapping[str, int] = field(default_factory=dict)
    # For each op whose integers are exact only below some magnitude: that magnitude.
    integer_bounds: Mapping[str, int] = field(default_factory=dict)
    # Whether a Loop's stacked outputs are wrong when its body never runs.
    loops_need_an_iteration: bool = False
    # The ops that keep a NaN here, beside those that do on any backend.
    keeps_nan: Collection[str] = ()
    # Those that give some NaN for a NaN, though maybe not in the original's places.
    passes_nan_on: Collection[str] = ()
    # Whether an engine's inputs are always on the host, where the runtime can look at their values.
    has_inputs_on_the_host: bool = False

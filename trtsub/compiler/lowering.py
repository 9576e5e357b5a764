"""Sets up the quantizing and the casting that a compile's precision calls for."""

from trtsub.backend_rules import Rules
from trtsub.backends.protocol import Limits
from trtsub.compiler.observations import Observations
from trtsub.compiler.options import Options
from trtsub.compiler.prepared import Prepared
from trtsub.errors import OptionError
from trtsub.ir.index import Graph, walk
from trtsub.ir.op_facts import QUANTIZERS, rounds_activations
from trtsub.options.precision import NumberFormat, Precision
from trtsub.partition.segments import Program, Segment
from trtsub.precision.fp32_form import Fp32Form, kept_by_options
from trtsub.precision.half.casting_pass import CastingPass
from trtsub.precision.half.lists import MixedPrecisionLists
from trtsub.precision.overrides import Overrides
from trtsub.precision.quantization.quantizing import FP8, Scheme
from trtsub.precision.quantization.quantizing_pass import QuantizingPass


class Lowering:
    """The passes apply it. The judges ask it which layers it lowers."""

    def __init__(
        self,
        prepared: Prepared,
        options: Options,
        limits: Limits,
        rules: Rules,
        observed: Observations,
    ) -> None:
        self._options, self._observed = options, observed
        asked = options.precision
        quantized = None if asked.quantized in rules.lacking else asked.quantized
        floats = NumberFormat.FP32 if asked.floats in rules.lacking else asked.floats
        scheme = _scheme(quantized, prepared.graph, options, limits, rules)
        model_is_fp16 = prepared.own_precision is Precision.FP16
        self.fp32 = Fp32Form(prepared.ranked, model_is_fp16, options, scheme is not None, floats)
        self.quantizing = QuantizingPass(
            quantized, scheme, self.fp32, prepared.ranked, observed.thresholds, observed.energies
        )
        self.casting = CastingPass(
            floats,
            MixedPrecisionLists(options.white_ops, options.black_ops, options.rules),
            limits.fp32_only.get(floats.dtype, ()),
            self.fp32,
            prepared.graph,
            observed.magnitudes,
        )
        self.is_to_fp16 = floats is NumberFormat.FP16
        self.can_sum_in_fp32 = self.is_to_fp16 and rules.fp32_sums is not None

    def observe(self, program: Program) -> None:
        """Runs some requests, for the magnitudes and thresholds that no earlier round has seen."""
        if self.is_to_fp16:
            self._observed.measure_magnitudes(program)
        engines = [each for each in program.segments if each.is_engine]
        narrowest = [name for each in engines for name in self.quantizing.inputs_in_4_bits(each)]
        self._observed.measure_energies(program, self.fp32.graph, narrowest)
        activations = [name for each in engines for name in self.quantizing.activations(each)]
        self._observed.calibrate(program, self.fp32.graph, activations, self.quantizing.format)

    def stays_as_exported(self, segment: Segment, overrides: Overrides) -> bool:
        """A model in fp16 is widened only if something is to change: that copies its weights."""
        if not (self.fp32.model_is_fp16 and self.is_to_fp16) or self.quantizing.scheme:
            return False
        options = self._options
        asked = options.black_ops, options.white_ops, kept_by_options(segment, options)
        return not any((*asked, overrides.raised, overrides.too_narrow))

    def lowered_nodes(
        self, graph: Graph, segment: Segment, overrides: Overrides
    ) -> list[tuple[NumberFormat, str]]:
        """Each format below fp32 that a converted node has in `graph`, with the node's name."""
        narrow = {
            name
            for node in walk(graph.nodes)
            if any(graph.tensor(each).dtype == self.casting.dtype for each in node.inputs)
            for name in node.origins
        }
        names = (node.name for node in walk(self.fp32.graph(segment).nodes))
        found = [(self.casting.format, name) for name in names if name in narrow]
        if quantized := self.quantizing.format:
            found += [(quantized, name) for name in self.quantizing.layers(segment, overrides)]
        return [each for each in found if each not in overrides.too_narrow]


def _scheme(
    quantized: NumberFormat | None, model: Graph, options: Options, limits: Limits, rules: Rules
) -> Scheme | None:
    """None if no 8-bit precision is asked, or the model is quantized already."""
    nodes = walk(model.nodes)
    if not quantized or any(node.op in QUANTIZERS or rounds_activations(node) for node in nodes):
        return None
    dtype = FP8 if quantized is NumberFormat.FP8 else "int8"
    if dtype not in limits.dtypes:
        raise OptionError(f"This backend has no {quantized}.")
    weight_only = options.weight_only or quantized is NumberFormat.INT4
    return Scheme(
        dtype,
        weight_only=weight_only,
        has_unsigned=rules.has_unsigned,
        weight_bits=8 if weight_only else rules.weight_bits,
        has_negative_scales=rules.takes_negative_scales,
    )

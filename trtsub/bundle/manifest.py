"""What manifest.json holds. Add only fields that have defaults: old bundles must still open."""

from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from trtsub.backends.protocol import Kernels, Points
from trtsub.options.precision import Precision
from trtsub.requests.feeds import Port
from trtsub.values import NonFinite

FORMAT = 1
MANIFEST_FILE = "manifest.json"
REFERENCE_FILE = "model.onnx"
# One request: each tensor's shape or values, by its name and "shape" or "values".
OptPoints = dict[tuple[str, str], list[int | float]]
# What a dimension of a decoder's input counts: the rows of the batch, the new tokens, the earlier
# ones, both of those, or the encoder's positions.
Length = Literal["batch", "new", "past", "total", "source"]
Axis = int | Length
# One more length that the host's model may take: how many of the last tokens get their logits.
KEPT = "kept"


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class NodeEntry(_Record):
    name: str
    op: str
    # Why it is on the CPU. None in an engine.
    reason: str | None
    reason_kind: str | None = None
    flops: int
    # At the opt shapes of the profiles after the first.
    later_flops: list[int] = []
    converters: list[str] = []
    # For convolutions and matrix products.
    precision: str | None = None
    # Whether the options or the accuracy guard held it in a wider precision.
    kept_wide: bool = False


class TensorEntry(_Record):
    """A tensor that enters or leaves a segment. `bytes` is its size at the opt shapes."""

    dtype: str
    bytes: int | None
    shape: Points | None = None


class GivenRange(_Record):
    name: str
    kind: Literal["shape", "values"]
    points: Annotated[list[list[int | float]], Field(min_length=3, max_length=3)]
    source: str
    # By axis, how a size follows from the dimensions that the model's inputs name.
    formulas: dict[int, str] = {}


class ProfileEntry(_Record):
    shapes: dict[str, Points]
    values: dict[str, Points] = {}


class DecoderEntry(_Record):
    """What `context` found out about a model that generates a sequence, step by step."""

    context: int
    # For each input that is understood: what each of its dimensions counts.
    axes: dict[str, list[Axis]]
    # The input of the new tokens.
    tokens: str
    # The length of the table that its ids look up, if the graph tells.
    vocabulary: int | None = None
    # For each output that is a cache: the input that it becomes in the next step.
    caches: dict[str, str]
    # The same for each state of a fixed size, such as a recurrent layer's.
    states: dict[str, str] = {}
    # The inputs that come from an encoder, and so stay the same through a sequence.
    held: list[str] = []
    # For a merged decoder: the outputs of its first step that become held inputs, and the input
    # that says whether a step has a cache.
    first_step: dict[str, str] = {}
    switch: str | None = None

    # The output that scores each token of the vocabulary, if there is one.
    logits: str | None = None
    # Whether one row of a batch changes another's answer. None if that was not tried.
    rows_mix: bool | None = None

    @property
    def carried(self) -> dict[str, str]:
        return self.caches | self.states


class CacheEntry(_Record):
    """How an engine keeps a decoder's cache to itself, and extends it in place."""

    # The engine's own inputs, in order.
    inputs: list[str]
    # For each output of the segment that is a cache: its input. A plan may number them, so they are
    # sorted, whatever the order of the JSON is.
    caches: Annotated[dict[str, str], AfterValidator(lambda pairs: dict(sorted(pairs.items())))]
    # The other inputs that stay on the device from step to step.
    held: list[str]
    # The cache's capacity in tokens, by the name that format 1 stores. With 0, it grows by itself.
    room: int
    # The model that makes each step's masks and positions on the host: how many nodes it has, and
    # its inputs that are lengths, by what they count.
    host_nodes: int
    host_lengths: dict[str, str]
    # Its outputs that must be all true, each with why the engine cannot take the request otherwise.
    conditions: dict[str, str] = {}
    # Why sequences of different lengths cannot share a run. Empty if they can.
    why_apart: str = ""
    # The bytes of one sequence's caches, with a batch of one and a full context.
    sequence_bytes: int = 0
    # For the report: whether no attention reads past the sequence's end, and the sizes of the plan
    # and of the weights that it was built from.
    by_lengths: bool = False
    plan_bytes: int = 0
    weight_bytes: int = 0


class EngineEntry(_Record):
    """The engine's own inputs, with their ranges. The original nodes may read more."""

    shapes: dict[str, Points]
    values: dict[str, Points] = {}
    # If the user named some: each optimization profile, in the plan's order. The above span them.
    profiles: dict[str, ProfileEntry] = {}
    # Groups of inputs and axes whose sizes must be equal, because the model names them alike.
    equal: list[list[tuple[str, int]]] = []
    # The failure that made it an engine apart from the one before.
    split_cause: str | None = None
    # One node for each attention in it, fused or not.
    attention: list[str] = []
    # For those of them that have something which is known to prevent fusion: a sentence on that.
    attention_obstacles: dict[str, str] = {}
    # False if the accuracy guard has found the precision tf32 too coarse.
    allows_tf32: bool = True
    # Whether its ONNX computes what the original nodes do, up to float32 rounding. None in a
    # bundle that does not say.
    is_exact: bool | None = None
    # For each input that is an index, or could overflow: the least and the greatest that it may be.
    index_ranges: dict[str, tuple[int, int]] = {}
    # For some inputs: what they must not hold, if on the host. It is a sum of 1 for NaN, 2 for
    # an infinity, 4 for a huge number, and 8 for +inf alone.
    unsafe_reals: dict[str, NonFinite] = {}
    # The plan's last outputs, where it has them. The first counts the values of a request that it
    # computes wrongly. The second is NaN or infinite if fp16 has overflowed.
    unsafe_count: str | None = None
    overflow_sum: str | None = None
    cache: CacheEntry | None = None


class Checked(_Record):
    """How an engine was checked. `note` says what was left out, or why nothing was done."""

    by: Literal["engine", "parser"] | None
    requests: int = 0
    note: str = ""
    # The kind of card that its plan ran on. A session on that kind does not check it again.
    card: str | None = None


class ControlFlow(_Record):
    """An If, Loop or Scan that the runtime drives. An omitted input or output is ""."""

    op: Literal["If", "Loop", "Scan"]
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, int | list[int]] = {}


class SegmentEntry(_Record):
    name: str
    kind: Literal["engine", "cpu"]
    inputs: list[str]
    outputs: list[str]
    nodes: list[NodeEntry]
    # The model's defaults that it reads, which a request may override.
    defaults: list[str] = []
    source: str | None = None
    plan: str | None = None
    original: str | None = None
    # For an engine with a cache: the files of the host's model, and of the engine's ONNX with the
    # segment's own inputs and outputs, which the checks run.
    host: str | None = None
    whole: str | None = None
    # The file of the requests that it answers when it first loads on a kind of card.
    check_requests: str | None = None
    engine: EngineEntry | None = None
    kernels: Kernels | None = None
    checked: Checked | None = None
    control_flow: ControlFlow | None = None
    bodies: dict[str, "ProgramEntry"] = {}

    @property
    def files(self) -> list[str]:
        models = self.source, self.original, self.host, self.whole
        return list(filter(None, (*models, self.plan, self.check_requests)))


class ProgramEntry(_Record):
    inputs: list[str]
    outputs: list[str]
    segments: list[SegmentEntry]

    def walk(self) -> Iterator[SegmentEntry]:
        """Each segment, followed by those in its bodies."""
        for segment in self.segments:
            yield segment
            for body in segment.bodies.values():
                yield from body.walk()

    def with_changes(self, changes: Callable[[SegmentEntry], Mapping[str, Any]]) -> "ProgramEntry":
        """`changes` gives new values for some fields of each segment."""
        segments = []
        for each in self.segments:
            bodies = {key: body.with_changes(changes) for key, body in each.bodies.items()}
            segments.append(each.model_copy(update={**changes(each), "bodies": bodies}))
        return self.model_copy(update={"segments": segments})


class BuildEntry(_Record):
    backend: str
    version: str
    target: list[str]
    precision: Precision
    workspace: int | None = None
    optimization_level: int | None = None


class TradeOff(_Record):
    """One choice of layers to raise. Its costs are estimates, beyond those with nothing raised."""

    raised: int
    # That of the worst row, which a `tolerance` is held to, or the metric's. An overflow has the
    # largest float, since JSON has no infinity.
    error: float
    # That of the whole output, where the default tolerance holds that to a limit of its own.
    whole_error: float | None = None
    # The output that came nearest to its limit, or went furthest beyond it.
    output: str | None
    extra_bytes: int
    # As a share of the time that the convolutions and matrix products take.
    extra_time: float


class Price(_Record):
    """What the layers that the accuracy guard raised have cost."""

    # From nothing raised to what the bundle has.
    trade_offs: list[TradeOff]
    # None where the backend does not tell its kernels.
    extra_kernels: int | None
    lost_attention: int | None


class Accuracy(_Record):
    """What the accuracy guard measured, and the nodes that it raised to fp32."""

    tolerance: float
    error: float
    samples: int
    checked_by: str
    raised: list[str]
    # What came nearest to its tolerance: an output with one of its own, or the user's metric.
    output: str | None = None
    by_metric: bool = False
    # Whether `samples` counts made-up requests, since the user gave none.
    made_up: bool = False
    # Where the tolerance follows the model, and the worst row needed that: the error of the whole
    # output, and its limit. `tolerance` is then the worst row's own limit.
    whole_error: float | None = None
    whole_tolerance: float | None = None
    # Whether the layers in 16 bits were made to sum in fp32.
    has_fp32_sums: bool = False
    price: Price | None = None


class Metadata(_Record):
    """The fields of ONNX Runtime's ModelMetadata."""

    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = {}


class Manifest(_Record):
    trtsub_format: int
    build: BuildEntry
    inputs: list[Port]
    outputs: list[Port]
    defaults: list[Port] = []
    metadata: Metadata = Metadata()
    program: ProgramEntry
    tensors: dict[str, TensorEntry]
    ranges: list[GivenRange] = []
    # If the user named some: the ranges given for each optimization profile. The above span them.
    profiles: dict[str, list[GivenRange]] = {}
    decoder: DecoderEntry | None = None
    # How offload="profitable" judged the engines.
    placement: Literal["all", "estimated", "measured"] = "all"
    # For each converter whose rewrite is not exact, how it differs.
    inexact: dict[str, str] = {}
    # The ops that ONNX Runtime lacks. A converter's form stands for them on the CPU too.
    substituted: list[str] = []
    accuracy: Accuracy | None = None
    # The error that `verify` allows, unless it is told another.
    tolerance: float
    # The default of its precision, whatever tolerance the user gave.
    usual_tolerance: float | None = None
    output_tolerances: dict[str, float] = {}
    metric_tolerance: float | None = None
    # The name of a built-in metric. A user's own is never stored.
    metric: str | None = None
    # Whether it has a decoder's default: a limit on the KL divergence of its logits.
    is_judged_by_logits: bool = False
    # If the tolerance follows the model: the bits that the operands of its products are rounded to.
    mantissa_bits: int | None = None
    warnings: list[str] = []
    # The warnings that go at the head of the report.
    alerts: list[str] = []
    # False if a crash, a timeout or a lack of memory shaped it. Another compile may do better.
    is_cacheable: bool = True
    # The SHA-256 of the model that was compiled, under "", and of each file of its external data.
    model_files: dict[str, str] = {}
    # The SHA-256 of every other file.
    files: dict[str, str] = {}

    @property
    def default_tolerance(self) -> float:
        """That of its precision, or of 8 bits if the model was quantized already."""
        return self.usual_tolerance or self.build.precision.tolerance

    def is_exact(self, segment: SegmentEntry) -> bool:
        """If the engine does not say, it is exact only where the whole bundle is."""
        if segment.engine and segment.engine.is_exact is not None:
            return segment.engine.is_exact
        return not self.inexact and self.default_tolerance <= Precision.TF32.tolerance

    @property
    def ranges_by_profile(self) -> dict[str, list[GivenRange]]:
        """The only profile is called "", unless the user named some."""
        return self.profiles or {"": self.ranges}

    @property
    def opt_points_by_profile(self) -> dict[str, OptPoints]:
        return {
            label: {(each.name, each.kind): each.points[1] for each in ranges}
            for label, ranges in self.ranges_by_profile.items()
        }

    @property
    def why_sequences_run_apart(self) -> str:
        """Empty if several sequences of a decoder can step in one run."""
        segments, decoder = self.program.segments, self.decoder
        engine = segments[0].engine if len(segments) == 1 else None
        if decoder and decoder.held:
            return "each holds its own encoder's outputs"
        if not (decoder and engine and (cache := engine.cache)):
            return "the model is not one engine that keeps its cache in place"
        if engine.shapes[next(iter(cache.caches.values()))][2][0] < 2:
            return "the batch is 1"
        if decoder.rows_mix is None:
            return "no made-up step has shown that the rows of a batch keep apart"
        return "the model mixes the rows of a batch" if decoder.rows_mix else cache.why_apart

    @property
    def opt_points(self) -> OptPoints:
        """The opt shapes and values of the first profile."""
        return next(iter(self.opt_points_by_profile.values()))

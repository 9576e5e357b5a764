"""`trtsub.quantize`: writes the quantized model as plain ONNX."""

import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from trtsub.backends.cpu import Cpu
from trtsub.bundle.reading import PathLike
from trtsub.compiler.options import Options
from trtsub.compiler.prepare import describe_ports, typed_graph
from trtsub.errors import OptionError
from trtsub.frontend.loading import ModelLike, load_model
from trtsub.frontend.model_files import model_file
from trtsub.ir.cutting import cut
from trtsub.ir.evaluating import evaluate
from trtsub.ir.index import Graph
from trtsub.ir.opsets import OpsetError
from trtsub.ir.patterns import matching_glob
from trtsub.ir.weights import Weights
from trtsub.options.precision import Precision
from trtsub.options.readers import path_of, whole_number, yes_or_no
from trtsub.precision.quantization import calibration
from trtsub.precision.quantization.quantizing import FP8, Scheme, layers, quantized, watched
from trtsub.requests.feeds import Signature
from trtsub.shapes.inference.operators import Operators
from trtsub.shapes.ranges.samples import Samples, SamplesLike
from trtsub.store.files import replacing
from trtsub.tellers.skip_quant import SkipQuantTeller

_LARGEST_PROTOBUF = 2**31 - 2**24


def quantize(
    model: ModelLike,
    output: PathLike,
    *,
    samples: SamplesLike = None,
    precision: str = "int8",
    bits: int = 8,
    fake: bool = False,
    weight_only: bool = False,
    observer: Any = None,
    scales: PathLike | None = None,
    save_scales: PathLike | None = None,
    skip_quant: Iterable[str] = (),
    fp32_nodes: Iterable[str] = (),
) -> list[str]:
    """Returns the names of the quantized layers. `fake` writes float arithmetic, not Q/DQ."""
    options = Options.for_compile(
        {
            "precision": precision,
            "weight_only": weight_only,
            "scales": scales,
            "skip_quant": skip_quant,
            "fp32_nodes": fp32_nodes,
            "save_scales": save_scales,
        }
    )
    scheme = Scheme(
        FP8 if options.precision is Precision.FP8 else "int8",
        whole_number("bits", bits, least=2, most=8),
        options.weight_only,
        yes_or_no("fake", fake),
    )
    is_8_bits_alone = options.precision in (Precision.INT8, Precision.FP8)
    if not is_8_bits_alone or (scheme.dtype == FP8 and (fake or bits != 8)):
        raise OptionError("quantize writes int8 at 2 to 8 bits, or fp8 as Q/DQ at 8 bits.")
    watcher = calibration.read_observer(
        "observer", observer or calibration.usual_observer(options.precision.quantized), bits
    )
    destination = path_of("output", output)
    if isinstance(model, str | Path) and model_file(model).resolve() == destination.resolve():
        raise OptionError(
            "The output is the model itself, which would be lost. Choose another path."
        )
    with tempfile.TemporaryDirectory(prefix="trtsub-") as name:
        folder = Path(name)
        weights = Weights(folder)
        original = load_model(model, weights)
        graph, *_ = typed_graph(original, weights, Operators(), options.converters)
        chosen = _chosen(graph, options)
        signature = Signature(describe_ports(original.graph.input, graph.inputs, graph))
        feeds = Samples.gather(samples, signature, folder / "samples")
        thresholds = _thresholds(graph, chosen, scheme, dict(options.scales or {}), feeds, watcher)
        try:
            result = cut(quantized(graph, set(chosen), thresholds, scheme), overridable=False)
        except OpsetError as error:
            raise OptionError(f"Q/DQ needs a newer opset, but {error}.") from error
        _save(result, original, graph, folder, destination)
    if options.save_scales:
        calibration.save_scales(options.save_scales, thresholds)
    return chosen


def _chosen(graph: Graph, options: Options) -> list[str]:
    teller = SkipQuantTeller(options.skip_quant)
    chosen = [
        node.name
        for node in layers(graph)
        if teller.tell(node, graph) and not matching_glob(node.name, options.fp32_nodes)
    ]
    if not chosen:
        raise OptionError(
            "There is nothing to quantize: no Conv, Gemm or MatMul with a float32 weight is left."
        )
    return chosen


def _thresholds(
    graph: Graph,
    chosen: list[str],
    scheme: Scheme,
    known: dict[str, float],
    samples: Samples,
    observer: Any,
) -> dict[str, float]:
    wanted = calibration.unknown_tensors(
        [] if scheme.weight_only else watched(graph, chosen), known, bool(samples)
    )
    if not wanted:
        return known
    cpu, watching = Cpu(optimize=False), replace(graph, outputs=tuple(wanted))
    return known | calibration.calibrate(
        observer, wanted, evaluate(cpu, watching, calibration.with_progress(samples))
    )


def _save(
    model: onnx.ModelProto, original: onnx.ModelProto, graph: Graph, folder: Path, path: Path
) -> None:
    """Writes the quantized model, with the original's inputs, outputs and metadata."""
    inputs = [info for info in original.graph.input if info.name in graph.inputs]
    for ports, declared in (model.graph.input, inputs), (model.graph.output, original.graph.output):
        del ports[:]
        ports.extend(declared)
    model.metadata_props.extend(original.metadata_props)
    onnx.load_external_data_for_model(model, str(folder))
    is_large = sum(len(each.raw_data) for each in model.graph.initializer) > _LARGEST_PROTOBUF
    try:
        with replacing(path) as draft:
            onnx.save(
                model,
                draft,
                "protobuf",
                save_as_external_data=is_large,
                location=f"{path.name}.data",
            )
    except OSError as error:
        raise OptionError(f"Cannot write '{path}': {error.strerror}.") from error

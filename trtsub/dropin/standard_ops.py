"""Lets ONNX Runtime open a model with TensorRT's own ops, as its TensorRT provider would."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trtsub.dropin.model_source import ModelSource
from trtsub.errors import Error


@contextlib.contextmanager
def in_standard_ops(model: ModelSource, op_libraries: tuple[str, ...]) -> Iterator[Path | None]:
    """A file of the model with converters' nodes in place of those ops. None if it has none."""
    # Late, since the compiler takes a second to import.
    from trtsub.compiler.emit.emitting import write_model
    from trtsub.compiler.prepare import typed_graph
    from trtsub.frontend.loading import load_model
    from trtsub.ir.cutting import cut
    from trtsub.ir.weights import Weights
    from trtsub.shapes.inference.operators import Operators

    with tempfile.TemporaryDirectory(prefix="trtsub-", ignore_cleanup_errors=True) as folder:
        weights, path = Weights(Path(folder)), None
        # For any other fault, ONNX Runtime's own error is the one that the program expects.
        with contextlib.suppress(Error, OSError):
            proto = load_model(model.for_compile(), weights)
            graph, _, replaced = typed_graph(proto, weights, Operators(op_libraries), ())
            if replaced:
                converted = cut(graph)
                converted.metadata_props.extend(proto.metadata_props)
                converted.graph.ClearField("output")
                converted.graph.output.extend(proto.graph.output)
                write_model(converted, path := Path(folder, "model.onnx"), weights)
        yield path

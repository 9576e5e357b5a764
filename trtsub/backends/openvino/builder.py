"""Reads ONNX with OpenVINO's front end, compiles it for this CPU, and exports the result."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trtsub.backends.failures import FailureKind, kind_of
from trtsub.backends.openvino.decoders import as_uncompiled_plan, keep_weights_narrow, make_stateful
from trtsub.backends.openvino.int8 import (
    FOR_INT8,
    NEEDS_EXACT_SUMS,
    fence_layers,
    fold_first_quantizations,
    saturates,
    spell_out_clamps,
)
from trtsub.backends.openvino.library import AS_WRITTEN, load_openvino, tidy
from trtsub.backends.openvino.outputs import (
    detach_echoes,
    detach_sequences,
    keep_results_of_branches,
)
from trtsub.backends.protocol import BuildSettings, Identity, Job, Outcome
from trtsub.errors import OptionError
from trtsub.options.precision import NumberFormat

# For rules that go by TensorRT's version, it counts as a current one.
_GENERATION = 10


class OpenVinoBuilder:
    def __init__(self, settings: BuildSettings) -> None:
        for option in "target", "workspace", "optimization_level", "plugin_libraries":
            if getattr(settings, option) not in (None, ()):
                raise OptionError(f"{option} is TensorRT's setting, which OpenVINO does not have.")
        if settings.device:
            raise OptionError("device chooses a GPU, and OpenVINO's engines run on the CPU.")
        self._openvino = load_openvino()
        self._core = self._openvino.Core()
        self._saturates = saturates(self._core, self._openvino)

    def identity(self) -> Identity:
        cpu = self._core.get_property("CPU", "FULL_DEVICE_NAME").strip()
        features = self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        target = f"{cpu}{' with bf16' * ('BF16' in features)}"
        version = self._openvino.__version__.split("-")[0]
        floats = NumberFormat.FP16, NumberFormat.BF16
        emulated = tuple(each for each in floats if each.name not in features)
        return Identity(
            "openvino",
            version,
            (target,),
            _GENERATION,
            True,
            emulated + (NumberFormat.INT8,) * self._saturates,
        )

    def supports(self, op: str) -> bool:
        """OpenVINO has no list of its ops, so each node is simply tried."""
        return True

    def is_device_idle(self) -> bool:
        """Never known, since the host's memory is shared with everything else on the machine."""
        return False

    def attempt(self, job: Job) -> Outcome:
        # It finds external data only beside a file.
        with tempfile.NamedTemporaryFile(suffix=".onnx", dir=job.folder, delete=False) as file:
            file.write(job.model)
        try:
            model = self._core.read_model(file.name)
        except RuntimeError as error:
            found = re.findall(
                r"ONNX node '<Node\(\w+\): (.*?)>': (.*?)\n\n", str(error), re.DOTALL
            )
            refused = {name: tidy(RuntimeError(why)) for name, why in found}
            return replace(_failed(error), parsed=False, refused=refused)
        finally:
            Path(file.name).unlink()
        if job.plan is not None:
            config, ops, has_wide_weights = AS_WRITTEN, self._openvino.opset13, False
            self._untie_square_weights(model)
            _broadcast_lone_channels(model, ops)
            for op in model.get_ops():
                if op.get_type_name() == "TopK":
                    # ONNX puts the lower index first among equal values.
                    op.set_attribute("stable", True)
            if b"QuantizeLinear" in job.model or b"QLinear" in job.model:
                config = FOR_INT8
                fold_first_quantizations(model, self._core, self._openvino)
                spell_out_clamps(model, ops)
                has_wide_weights = fence_layers(model, ops, self._saturates)
            try:
                if job.states:
                    make_stateful(model, job.states, self._openvino)
                is_narrow = (
                    bool(job.states)
                    and config is AS_WRITTEN
                    and NumberFormat.FP16 in self.identity().emulated
                    and keep_weights_narrow(model, ops)
                )
                detach_sequences(model, ops)
                keep_results_of_branches(model, ops)
                compiled = self._core.compile_model(model, "CPU", config)
                if detach_echoes(model, compiled, ops):
                    compiled = self._core.compile_model(model, "CPU", config)
                plan = (
                    as_uncompiled_plan(model, job.folder, self._openvino)
                    if is_narrow
                    else compiled.export_model().getbuffer()
                )
            except RuntimeError as error:
                return _failed(error)
            mark = NEEDS_EXACT_SUMS if has_wide_weights and not self._saturates else b""
            job.plan.write_bytes(mark + plan)
        return Outcome()

    def _untie_square_weights(self, model: Any) -> None:
        """OpenVINO 2026.5 packs a weight once for each address and shape. So one that is read both
        as it is and transposed would lose its transposition."""
        for op in model.get_ops():
            if op.get_type_name() == "Constant" and len(op.shape) == 2 and len(set(op.shape)) == 1:
                for reader in list(op.output(0).get_target_inputs())[1:]:
                    copy = self._openvino.op.Constant(op.get_tensor_view(), False)
                    reader.replace_source_output(copy.output(0))


def _broadcast_lone_channels(model: Any, ops: Any) -> None:
    """OpenVINO 2026.5 gives wrong values for a Tile that repeats the only channel of a Softmax's
    result. So a Broadcast repeats any such channel, and the Tile does the other axes.
    """
    for tile in model.get_ops():
        if tile.get_type_name() != "Tile":
            continue
        x, shape = tile.input_value(0), tile.input_value(0).get_partial_shape()
        source = tile.input_value(1).get_node()
        source = source.input_value(0).get_node() if source.get_type_name() == "Convert" else source
        repeats = np.array(getattr(source, "data", ()), np.int64)
        is_picture = shape.rank.is_static and len(shape) == repeats.size >= 4
        if is_picture and shape[1].get_max_length() == 1 and repeats[1] > 1:
            channels = np.where(np.arange(repeats.size) == 1, repeats, 1)
            wide = ops.broadcast(x, channels, broadcast_spec="BIDIRECTIONAL")
            tile.input(0).replace_source_output(wide.output(0))
            tile.input(1).replace_source_output(ops.constant(repeats // channels).output(0))


def _failed(error: RuntimeError) -> Outcome:
    return Outcome(tidy(error), kind_of(str(error), FailureKind.REFUSED))

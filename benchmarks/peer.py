"""The fp16 engine that a user gets by hand: a plain cast of the model, given to TensorRT whole."""

import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16

from trtsub.backends import BACKENDS
from trtsub.backends.protocol import BuildSettings, Job
from trtsub.backends.worker import Worker
from trtsub.options.precision import Precision

PLAN, SOURCE = "peer.plan", "peer.onnx"


def build_peer(model, folder, backend, target):
    """Writes its files into `folder`. Returns its kernels, or None if TensorRT refuses it."""
    cast = convert_float_to_float16(onnx.load(model.path()), keep_io_types=True, op_block_list=[])
    onnx.save(cast, folder / SOURCE)
    shapes = {
        name: given if isinstance(given[0], tuple) else (given,) * 3
        for name, given in model.shapes.items()
    }
    with Worker(
        BACKENDS[backend], BuildSettings(tuple(target), precision=Precision.FP16), 1800
    ) as worker:
        return worker.attempt(
            Job(cast.SerializeToString(), folder, shapes, {}, folder / PLAN)
        ).kernels

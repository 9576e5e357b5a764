"""Models as ONNX Runtime's optimizer and quantizers leave them."""

from types import SimpleNamespace

import onnx

from benchmarks import exports
from benchmarks import real_inputs as real
from benchmarks.downloads import hub, made_once


def _fuse(source, kind, heads, width, path):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), kind, heads, width, opt_level=0).save_model_to_file(str(path))


@made_once
def minilm_fused(path):
    _fuse(hub(real.MINILM, "onnx/model.onnx"), "bert", 12, 384, path)


@made_once
def gpt2_fused(path):
    _fuse(exports.gpt2(), "gpt2", 12, 768, path)


@made_once
def minilm_4bit(path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(hub(real.MINILM, "onnx/model.onnx")), block_size=32)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def _quantize_resnet(path, form):
    from onnxruntime.quantization import QuantFormat, quantize_static

    feeds = ({"pixel_values": each} for each in real.photographs(224))
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantize_static(exports.resnet(), path, reader, QuantFormat[form], per_channel=True)


@made_once
def resnet_qdq(path):
    _quantize_resnet(path, "QDQ")


@made_once
def resnet_qoperator(path):
    _quantize_resnet(path, "QOperator")

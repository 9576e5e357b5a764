"""TensorRT's Runtime and engine. An engine's inputs and outputs come from the real parser."""

import hashlib
import json
import math
import weakref
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime
import tensorrt_rtx as real

# Under `trtsub exec`, the name in the package is the drop-in session.
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from tests.standin.context import ExecutionContext
from tests.standin.gathers import with_lenient_gathers
from tests.standin.gpu import CudaError, require
from tests.standin.rounding import rounding

_RTX_ONLY = "ComputeCapability", "CudaGraphStrategy", "DynamicShapesKernelSpecializationStrategy"
_QUIET = real.Logger(real.Logger.INTERNAL_ERROR)


class TensorRTModule:
    def __init__(self, gpu, rtx):
        self._gpu, self._rtx = gpu, rtx

    def __getattr__(self, name):
        if name in _RTX_ONLY and not self._rtx:
            raise AttributeError(name)
        return getattr(real, name)

    def Runtime(self, logger):
        if self._gpu.failures.pop("start", 0):
            logger.log(real.ILogger.Severity.ERROR, "CUDA initialization failure")
            raise TypeError("pybind11::init(): factory function returned nullptr")
        return Runtime(self._gpu, logger, self._rtx)


class Runtime:
    def __init__(self, gpu, logger, rtx):
        self._gpu, self._logger, self._rtx = gpu, logger, rtx

    def deserialize_cuda_engine(self, serialized_engine):
        known = self._gpu.plan(hashlib.sha256(serialized_engine).hexdigest())
        if not self._succeeds("deserialize"):
            return None
        if not known:
            return self._fail("The plan is for another GPU.") or None
        return Engine(self, known, bytes(serialized_engine))

    def _succeeds(self, call):
        try:
            self._gpu.count(call)
        except CudaError as error:
            return self._fail(str(error))
        return True

    def _fail(self, message):
        self._logger.log(real.ILogger.Severity.ERROR, message)
        return False


class Engine:
    def __init__(self, runtime, known, plan):
        self._runtime, self._known, self._plan = runtime, known, plan
        self._contexts = weakref.WeakSet()
        network = real.Builder(_QUIET).create_network(0)
        parser = real.OnnxParser(network, _QUIET)
        require(parser.parse_from_file(str(known["source"])), "the source must parse")
        inputs = [network.get_input(index) for index in range(network.num_inputs)]
        outputs = [network.get_output(index) for index in range(network.num_outputs)]
        self._inputs = [tensor.name for tensor in inputs]
        self._outputs = [tensor.name for tensor in outputs]
        self._described = {t.name: (t.dtype, tuple(t.shape)) for t in (*inputs, *outputs)}
        self._on_host = {t.name for t in inputs if t.is_shape_tensor} | {*known.get("on_host", ())}
        self._aliases = {
            layer.get_output(0).name: layer.get_input(0).name
            for layer in network
            if layer.type == real.LayerType.KV_CACHE_UPDATE
        }
        self._layers = [layer.name for layer in network]
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        model = known.get("computes") or rounding(
            Path(known["source"]), known.get("rounds_at_random")
        )
        model = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        self._session = InferenceSession(model, options)
        self._lenient = lambda: InferenceSession(with_lenient_gathers(model), options)
        self.num_io_tensors = len(self._described)
        profiles = known.get("profiles") or [known]
        self.num_optimization_profiles = len(profiles)
        self._most_scratch = [
            self._scratch_for(points[2] for points in each["shapes"].values()) for each in profiles
        ]
        self.device_memory_size_v2 = max(self._most_scratch)

    def _run(self, feed):
        try:
            return self._session.run(self._outputs, feed)
        except InvalidArgument as error:
            if "out of data bounds" not in str(error):
                raise
        return self._lenient().run(self._outputs, feed)

    def _scratch_for(self, shapes):
        return 512 * self.num_io_tensors + sum(map(math.prod, shapes))

    def _is_free(self, profile, context):
        others = (each for each in self._contexts if each is not context)
        is_taken = any(each.active_optimization_profile == profile for each in others)
        return self._runtime._gpu.shares_profiles or not is_taken

    def serialize(self):
        return memoryview(self._plan)

    def get_aliased_input_tensor(self, name):
        return self._aliases.get(name)

    def get_device_memory_size_for_profile_v2(self, profile_index):
        return self._most_scratch[profile_index]

    def create_engine_inspector(self):
        layers = [{"Name": name, "LayerType": "kgen", "Inputs": []} for name in self._layers]
        told = self._known.get("inspector", json.dumps({"Layers": layers}))
        return SimpleNamespace(get_engine_information=lambda form: told)

    def get_tensor_name(self, index):
        # No order is promised.
        return sorted(self._described, reverse=True)[index]

    def get_tensor_dtype(self, name):
        return self._described[name][0]

    def get_tensor_shape(self, name):
        return real.Dims(self._described[name][1])

    def get_tensor_mode(self, name):
        return real.TensorIOMode.INPUT if name in self._inputs else real.TensorIOMode.OUTPUT

    def get_tensor_location(self, name):
        return real.TensorLocation.HOST if name in self._on_host else real.TensorLocation.DEVICE

    def is_shape_inference_io(self, name):
        return name in self._on_host

    def create_runtime_config(self):
        require(self._runtime._rtx, "TensorRT before 10.11 has no runtime config")
        return RuntimeConfig(self._runtime._gpu)

    def create_execution_context(self, strategy):
        config = strategy if isinstance(strategy, RuntimeConfig) else None
        managed = real.ExecutionContextAllocationStrategy.USER_MANAGED
        require((config._strategy if config else strategy) == managed, "scratch is to be shared")
        if config and config.cuda_graph_strategy != real.CudaGraphStrategy.DISABLED:
            self._runtime._gpu.count("context_that_captures")
        if problem := self._known.get("no_context"):
            return self._runtime._fail(problem) or None
        if not self._runtime._succeeds("create_context"):
            return None
        self._contexts.add(context := ExecutionContext(self, config))
        return context


class RuntimeConfig:
    def __init__(self, gpu):
        self._gpu, self._strategy = gpu, None
        self.cuda_graph_strategy = real.CudaGraphStrategy.DISABLED
        strategies = real.DynamicShapesKernelSpecializationStrategy
        self.dynamic_shapes_kernel_specialization_strategy = strategies.LAZY

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return RuntimeCache(self._gpu)

    def set_runtime_cache(self, cache):
        return True


class RuntimeCache:
    def __init__(self, gpu):
        self._gpu = gpu

    def serialize(self):
        return memoryview(b"kernels")

    def deserialize(self, blob):
        self._gpu.count("load_kernels")
        return blob == b"kernels"

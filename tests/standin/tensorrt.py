"""TensorRT's Runtime and engine. An engine's inputs and outputs come from the real parser."""

import hashlib
import math

import onnx
import onnxruntime
import tensorrt_rtx as real

from tests.standin.context import ExecutionContext
from tests.standin.gpu import CudaError, require

_RTX_ONLY = "ComputeCapability", "CudaGraphStrategy"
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
        known = self._gpu.plans.get(hashlib.sha256(serialized_engine).hexdigest())
        if not self._succeeds("deserialize"):
            return None
        return Engine(self, known) if known else self._fail("The plan is for another GPU.") or None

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
    def __init__(self, runtime, known):
        self._runtime, self._known = runtime, known
        network = real.Builder(_QUIET).create_network(0)
        parser = real.OnnxParser(network, _QUIET)
        require(parser.parse_from_file(str(known["source"])), "the source must parse")
        inputs = [network.get_input(index) for index in range(network.num_inputs)]
        outputs = [network.get_output(index) for index in range(network.num_outputs)]
        self._inputs = [tensor.name for tensor in inputs]
        self._outputs = [tensor.name for tensor in outputs]
        self._described = {t.name: (t.dtype, tuple(t.shape)) for t in (*inputs, *outputs)}
        self._on_host = {t.name for t in inputs if t.is_shape_tensor} | {*known.get("on_host", ())}
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        model = known.get("computes", known["source"])
        model = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        self._session = onnxruntime.InferenceSession(model, options)
        self.num_io_tensors = len(self._described)
        profiles = known.get("profiles") or [known]
        self.num_optimization_profiles = len(profiles)
        self.device_memory_size_v2 = max(
            self._scratch_for(points[2] for points in each["shapes"].values()) for each in profiles
        )

    def _scratch_for(self, shapes):
        return 512 * self.num_io_tensors + sum(map(math.prod, shapes))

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
        return ExecutionContext(self, config) if self._runtime._succeeds("create_context") else None


class RuntimeConfig:
    def __init__(self, gpu):
        self._gpu, self._strategy = gpu, None
        self.cuda_graph_strategy = real.CudaGraphStrategy.DISABLED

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

"""Parses ONNX and builds plans, with NVIDIA's parser and builder."""

import contextlib
import re
from dataclasses import replace
from typing import Any

from trtsub.backends.cuda.device import description_of
from trtsub.backends.cuda.drivers import open_device
from trtsub.backends.failures import FailureKind, cuda_error_numbers, kind_of
from trtsub.backends.protocol import (
    BuildSettings,
    Identity,
    Job,
    Kernels,
    OptimizationProfile,
    Outcome,
)
from trtsub.backends.runtime_protocol import NoDevice
from trtsub.backends.tensorrt.kernels import from_inspector, from_log
from trtsub.backends.tensorrt.library import (
    DEVICE_TOO_FULL,
    INCONSISTENT_PROFILE,
    TACTIC_TOO_LARGE,
    Library,
)
from trtsub.backends.tensorrt.targets import (
    STANDARD_ONLY,
    advice_without_a_target,
    missing_types,
    rtx_targets,
)
from trtsub.errors import CompileError, EngineError, OptionError
from trtsub.options.precision import Precision
from trtsub.store import Store

# TensorRT-RTX has its own version numbers, and the ops of TensorRT 10.
_RTX_GENERATION = 10
# A desktop, and this process's own context, take some memory of a GPU that is otherwise idle.
_FREE_WHEN_IDLE = 0.85


class TensorRTBuilder:
    def __init__(self, name: str, library: Library, settings: BuildSettings) -> None:
        self._name, self._library, self._settings = name, library, settings
        self._trt = library.trt
        # TensorRT builds for, and times its kernels on, the thread's current device.
        self._on_device: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        try:
            self._on_device = device = open_device("cuda-bindings", settings.device)
            self._gpu: str | None = device.capability
            self._card: str | None = description_of(device)
        except NoDevice as absent:
            self._gpu = self._card = None
            if not library.is_rtx:
                raise CompileError(f"Standard TensorRT builds only on a GPU: {absent}.") from None
        self._target = self._checked_target()
        # RTX is tried on any card, and says itself whether it works there.
        is_rtx_on_a_gpu = library.is_rtx and self._gpu
        self._remedy = advice_without_a_target(self._trt, str(self._gpu)) if is_rtx_on_a_gpu else ""
        with self._on_device:
            library.load_plugins(settings.plugin_libraries)
            try:
                self._builder = library.create("Builder")
            except EngineError as error:
                raise EngineError(f"{error} {self._remedy}".rstrip()) from None
            self._asked = self._open_parser()

    def identity(self) -> Identity:
        version = self._trt.__version__
        generation = _RTX_GENERATION if self._library.is_rtx else int(version.split(".")[0])
        runs_here = self._gpu in self._target
        return Identity(
            self._name,
            version,
            self._target,
            generation,
            runs_here,
            remedy=self._remedy,
            card=self._card,
        )

    def supports(self, op: str) -> bool:
        return bool(self._asked[1].supports_operator(op))

    def is_device_idle(self) -> bool:
        if self._gpu is None:
            return False
        from trtsub.backends.cuda.cuda_driver import free_share

        with self._on_device:
            return free_share() >= _FREE_WHEN_IDLE

    def attempt(self, job: Job) -> Outcome:
        with self._on_device:
            return self._attempt(job)

    def _attempt(self, job: Job) -> Outcome:
        self._library.errors.clear()
        self._library.warnings.clear()
        self._library.engine_facts.clear()
        network, parser = self._open_parser()
        if not parser.parse(job.model, str(job.folder / "model.onnx")):
            errors = [parser.get_error(index) for index in range(parser.num_errors)]
            refused = {error.node_name(): _tidy(error.desc()) for error in reversed(errors)}
            first = _tidy(errors[0].desc() if errors else self._library.complaint())
            kind = kind_of(first, FailureKind.REFUSED)
            return Outcome(first, kind, parsed=False, refused=dict(reversed(refused.items())))
        inputs = [network.get_input(index) for index in range(network.num_inputs)]
        shape_inputs = tuple(tensor.name for tensor in inputs if tensor.is_shape_tensor)
        for name in shape_inputs:
            if name not in job.values:
                return Outcome(
                    f"the values of '{name}' decide a shape, and have no range; "
                    "give shape_values for that tensor",
                    FailureKind.NO_RANGE,
                    parsed=False,
                )
        results = (network.get_output(index) for index in range(network.num_outputs))
        outputs = {each.name: (_dtype_name(each.dtype), each.shape.__len__()) for each in results}
        parsed = Outcome(shape_inputs=shape_inputs, outputs=outputs)
        if job.plan is None:
            return parsed
        config = self._config(job.allows_tf32)
        profiles = job.profiles or [OptimizationProfile(job.shapes, job.values)]
        accepted = all(self._add_profile(config, inputs, each) for each in profiles)
        plan = self._build(network, config) if accepted else None
        if plan is None:
            return self._failed_build()
        if warning := self._library.warnings.get(INCONSISTENT_PROFILE):
            # It builds all the same, but that engine fails on a part of its range.
            return Outcome(_tidy(warning))
        job.plan.write_bytes(plan)
        return replace(parsed, kernels=self._kernels(plan))

    def _failed_build(self) -> Outcome:
        complaint = self._library.complaint()
        # Standard TensorRT skips each kernel that does not fit with a warning, and then only says
        # that none is left.
        skipped = self._library.warnings.get(DEVICE_TOO_FULL)
        # With a workspace, this one may be about that limit, which no waiting lifts.
        if self._settings.workspace is None:
            skipped = skipped or self._library.warnings.get(TACTIC_TOO_LARGE)
        if skipped and "not find any implementation" in complaint:
            return Outcome(f"{_tidy(complaint)}. {_tidy(skipped)}", FailureKind.OUT_OF_MEMORY)
        is_cudas = re.search(r"(?i)cuda ?(runtime|driver|error)", _tidy(complaint))
        is_fault = self._gpu and (is_cudas or cuda_error_numbers(complaint))
        kind = kind_of(complaint, FailureKind.FAULT if is_fault else FailureKind.REFUSED)
        return Outcome(_tidy(complaint), kind)

    def _add_profile(self, config: Any, inputs: list[Any], ranges: OptimizationProfile) -> bool:
        profile = self._builder.create_optimization_profile()
        for tensor in inputs:
            if tensor.is_shape_tensor:
                profile.set_shape_input(tensor.name, *map(list, ranges.values[tensor.name]))
            elif -1 in tuple(tensor.shape):
                profile.set_shape(tensor.name, *ranges.shapes[tensor.name])
        return bool(profile) and config.add_optimization_profile(profile) >= 0

    def _kernels(self, plan: Any) -> Kernels | None:
        """They are only for the report, so a list that cannot be read does not fail the build."""
        with contextlib.suppress(AttributeError, EngineError, LookupError, TypeError, ValueError):
            if self._library.is_rtx:
                return from_log(self._library.engine_facts)
            engine = self._library.create("Runtime").deserialize_cuda_engine(plan)
            return from_inspector(self._trt, self._library.check(engine, "load the plan"))
        return None

    def _open_parser(self) -> tuple[Any, Any]:
        strongly_typed = 1 << int(self._trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = self._builder.create_network(strongly_typed)
        return network, self._trt.OnnxParser(network, self._library.logger)

    def _checked_target(self) -> tuple[str, ...]:
        asked = self._settings.target
        if not self._library.is_rtx:
            if asked and asked != (self._gpu,):
                raise OptionError(f"Standard TensorRT builds only for this GPU, {self._gpu}.")
            return (str(self._gpu),)
        known = rtx_targets(self._trt)
        if not asked:
            # With no target given, RTX leaves out Turing, and those that lack a type of the model.
            able = (
                name for name in known if not missing_types(name, self._settings.precision.formats)
            )
            return (self._gpu,) if self._gpu else tuple(name for name in able if name != "sm75")
        if asked != (self._gpu,) and (unknown := [name for name in asked if name not in known]):
            if unknown[0] in STANDARD_ONLY:
                raise OptionError(advice_without_a_target(self._trt, unknown[0]))
            raise OptionError(f"Unknown target '{unknown[0]}'. Choose from: {', '.join(known)}.")
        return asked

    def _config(self, allows_tf32: bool) -> Any:
        trt, settings = self._trt, self._settings
        config = self._builder.create_builder_config()
        # Without it, TensorRT tells only the names of its kernels.
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        if settings.precision is not Precision.TF32 or not allows_tf32:
            config.clear_flag(trt.BuilderFlag.TF32)
        if settings.workspace is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace)
        if settings.optimization_level is not None:
            config.builder_optimization_level = settings.optimization_level
        if self._library.is_rtx and (settings.target or self._gpu):
            names = ["CURRENT"] if self._target == (self._gpu,) else self._target
            config.num_compute_capabilities = len(names)
            for index, name in enumerate(names):
                capability = getattr(trt.ComputeCapability, name.upper())
                self._library.check(config.set_compute_capability(capability, index), "set target")
        return config

    def _build(self, network: Any, config: Any) -> Any:
        # A timing cache does nothing for RTX, and makes it look for a GPU.
        if self._library.is_rtx or self._settings.cache_dir is None:
            return self._builder.build_serialized_network(network, config)
        store, key = Store(self._settings.cache_dir), Store.key("timings", self.identity())
        timings = config.create_timing_cache(store.read(key) or b"")
        if timings is None or not config.set_timing_cache(timings, False):
            timings = config.create_timing_cache(b"")
            config.set_timing_cache(timings, False)
        plan = self._builder.build_serialized_network(network, config)
        if plan is not None:
            store.write(key, bytes(timings.serialize()))
        return plan


def _dtype_name(dtype: Any) -> str:
    name = str(dtype.name).lower()
    return {"float": "float32", "half": "float16"}.get(name, name)


def _tidy(message: str) -> str:
    """TensorRT's message, without the places in its own source, and of a readable length."""
    message = re.sub(r"\[\w+\.cpp:[^\]]*\] |\bIn \S+ at \S+:\d+|Error Code:? \d+: ", "", message)
    message = " ".join(message.split())
    # Without a GPU, a complaint about the driver trails the real error.
    message = re.sub(r"(?<=.) Cuda Runtime \( ?\(cudaError 35:.*", "", message)
    message = re.sub(
        r"^Invalid Node - \S+ (?:\w+::\w+: )?[\w ]+ Error \((.*?) ?\)$", r"\1", message
    )
    if "isInFlight" in message:
        # TensorRT-RTX 1.7 fails this assertion of its own, and says no more.
        message = "it cannot work out a size from the node's inputs"
    # The condition of an assertion says less than the words that follow it.
    message = re.sub(r"^IBuilder::\w+: [\w ]+ \((.*)\)$", r"\1", message)
    message = re.sub(r'^.* && "(.*)"$', r"\1", message)
    message = re.sub(r"^(Assertion failed: .*?: |\[myelin.*?\) failed\. )(?=\w)", "", message)
    message = message.rstrip(". ")
    return message if len(message) <= 400 else f"{message[:300]} ... {message[-95:]}"

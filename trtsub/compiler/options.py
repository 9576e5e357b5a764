"""The options of `compile` and `explain`. docs/api.md says what each one does."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import SkipValidation

from trtsub.backends import BACKENDS
from trtsub.backends.protocol import BuildSettings
from trtsub.checks.compare.metrics import Metric, read_metric
from trtsub.checks.compare.tolerances import read_tolerance
from trtsub.compiler.emit.gates import Gates
from trtsub.compiler.plugins import all_plugins, instances, plugin_names
from trtsub.converters import Converter
from trtsub.errors import OptionError, choose, suggestion
from trtsub.options import OptionsModel, read_by
from trtsub.options.machine import MachineOptions
from trtsub.options.precision import NumberFormat
from trtsub.options.readers import (
    globs,
    positive_number,
    size_in_bytes,
    whole_number,
    words,
    yes_or_no,
)
from trtsub.partition.partitioner import ORDERS
from trtsub.precision import MixedPrecisionLists
from trtsub.precision.options import PrecisionOptions
from trtsub.precision.quantization.calibration import scales_destination
from trtsub.shapes.ranges.samples import SamplesLike
from trtsub.tellers import Teller
from trtsub.tellers.rules import RULES

# The options that mean nothing at other precisions.
_ONLY_FOR = {
    **dict.fromkeys(("white_ops", "black_ops"), (NumberFormat.FP16, NumberFormat.BF16)),
    **dict.fromkeys(("observer", "scales", "save_scales"), (NumberFormat.INT8, NumberFormat.FP8)),
    "weight_only": (NumberFormat.INT4, NumberFormat.INT8, NumberFormat.FP8),
}


class ProfileOptions(OptionsModel):
    """The ranges of one optimization profile. They are read later, since that takes the model."""

    dims: SkipValidation[Mapping[str, Any] | None] = None
    shapes: SkipValidation[Mapping[str, Any] | None] = None
    shape_values: SkipValidation[Mapping[str, Any] | None] = None
    samples: Annotated[SamplesLike, read_by(lambda _, value: value)] = None


def _read_profiles(option: str, value: object) -> dict[str, ProfileOptions]:
    if not isinstance(value, Mapping) or not all(isinstance(e, Mapping) for e in value.values()):
        raise OptionError(
            f"{option} maps names to ranges, as in {{'decode': {{'dims': {{'sequence': 1}}}}}}."
        )
    for name, given in value.items():
        if not (isinstance(name, str) and name.strip()):
            raise OptionError(f"{option} needs a name for each profile. Got {name!r}.")
        for key in given:
            if key not in (known := ProfileOptions.model_fields):
                raise OptionError(
                    f"{option}.{name} has the unknown key '{key}'.{suggestion(key, known)} "
                    f"A profile takes: {', '.join(known)}."
                )
    return {name: ProfileOptions.read(given) for name, given in value.items()}


def _read_targets(option: str, value: object) -> tuple[str, ...]:
    """8.9, 89, sm_89 and SM89 are all "sm89"."""
    plain = (re.sub(r"^(?:sm)?_?(\d+)\.?(\d)$", r"sm\1\2", w.lower()) for w in words(option, value))
    return tuple(dict.fromkeys(plain))


class Options(Gates, PrecisionOptions, ProfileOptions, MachineOptions):
    profiles: Annotated[Mapping[str, ProfileOptions] | None, read_by(_read_profiles)] = None
    context: Annotated[int | None, read_by(whole_number, 2, 2**24)] = None

    backend: Annotated[str, read_by(choose, ("auto", *BACKENDS))] = "auto"
    target: Annotated[tuple[str, ...], read_by(_read_targets)] = ()
    workspace: Annotated[int | None, read_by(size_in_bytes)] = None
    optimization_level: Annotated[int | None, read_by(whole_number, 0, 5)] = None
    build_timeout: Annotated[float, read_by(positive_number)] = 1800

    rules: Annotated[str, read_by(choose, RULES)] = "default"
    order: Annotated[str, read_by(choose, ORDERS)] = "dependency"
    offload: Annotated[str, read_by(choose, ("profitable", "all"))] = "profitable"
    cpu_ops: Annotated[tuple[str, ...], read_by(words)] = ()
    cpu_nodes: Annotated[tuple[str, ...], read_by(globs)] = ()
    skip_quant: Annotated[tuple[str, ...], read_by(globs)] = ()
    tellers: Annotated[tuple[Teller, ...], read_by(instances, Teller)] = ()
    converters: Annotated[tuple[Converter, ...], read_by(instances, Converter)] = ()
    plugin: Annotated[tuple[str, ...], read_by(lambda _, value: plugin_names(value))] = ()

    check: Annotated[bool, read_by(yes_or_no)] = True
    # By a glob of output names.
    tolerance: Annotated[Mapping[str, float] | None, read_by(read_tolerance)] = None
    metric: Annotated[Metric | None, read_by(read_metric)] = None
    save_scales: Annotated[Path | None, read_by(scales_destination)] = None

    @classmethod
    def for_compile(cls, given: Mapping[str, Any]) -> Self:
        """As `read`. It also checks that the options go together, and loads the plugins."""
        options = cls.read(given)
        for name, precisions in _ONLY_FOR.items():
            if getattr(options, name) and {*precisions}.isdisjoint(options.precision.formats):
                raise OptionError(f"{name} needs the precision {' or '.join(precisions)}.")
        if options.context and options.profiles:
            raise OptionError("context derives a decoder's profiles, so give it or profiles.")
        MixedPrecisionLists(options.white_ops, options.black_ops)
        tellers, converters = all_plugins(options.plugin)
        loaded = {
            "tellers": options.tellers + tellers,
            "converters": options.converters + converters,
        }
        return options.model_copy(update=loaded)

    @property
    def has_samples(self) -> bool:
        return any(each.samples is not None for each in (self, *(self.profiles or {}).values()))

    @property
    def build_settings(self) -> BuildSettings:
        return BuildSettings(
            device=self.device,
            target=self.target,
            workspace=self.workspace,
            optimization_level=self.optimization_level,
            precision=self.precision,
            plugin_libraries=self.plugin_libraries,
            cache_dir=self.cache_dir,
        )

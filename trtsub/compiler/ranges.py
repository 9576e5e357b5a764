"""Reads the options that give ranges, and derives those of every tensor in each profile."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from trtsub.backends.cpu import Cpu
from trtsub.compiler.options import Options, ProfileOptions
from trtsub.decoder.detect import Decoder, find_caches, find_decoder
from trtsub.decoder.profiles import context_profiles
from trtsub.errors import OptionError
from trtsub.ir.index import Graph
from trtsub.requests.feeds import Port, Signature
from trtsub.runtime.sequence.decoder_state import as_a_first_step
from trtsub.shapes.inference.operators import Operators
from trtsub.shapes.ranges.data_sizes import DataSizes
from trtsub.shapes.ranges.derive import ProfileRanges, Ranges, derive_ranges
from trtsub.shapes.ranges.dimensions import read_dims
from trtsub.shapes.ranges.input_ranges import Given, NoInputRange, input_ranges, read_ranges
from trtsub.shapes.ranges.probe import follow_points
from trtsub.shapes.ranges.proposals.flags import ask_for_ranges
from trtsub.shapes.ranges.samples import Samples
from trtsub.shapes.ranges.validity import first_fault


@dataclass(frozen=True)
class Ranging:
    graph: Graph
    inputs: list[Port]
    defaults: list[Port]
    operators: Operators
    cpu: Cpu

    def ranges(self, options: Options, scratch: Path) -> tuple[Ranges, Samples]:
        """The ranges of every tensor in each profile, and the samples of all the profiles."""
        signature = Signature(self.inputs, self.defaults)
        shared, decoder = self._given(options), self.decoder(options)
        completed = partial(
            as_a_first_step, entry=decoder.entry if decoder else None, inputs=self.inputs
        )
        common = Samples.gather(options.samples, signature, scratch / "samples", completed)
        if decoder:
            return self._for_a_decoder(decoder, shared, common), common
        wanted: Mapping[str, ProfileOptions] = options.profiles or {"": ProfileOptions()}
        profiles, samples = {}, []
        for number, (name, profile) in enumerate(wanted.items()):
            with _in_profile(name):
                own = Samples.gather(profile.samples, signature, scratch / f"samples{number}")
                samples.append(own or common)
                given = shared.overridden_by(self._given(profile))
                profiles[name] = self._profile(given, samples[-1])
        files = dict.fromkeys(file for each in (*samples, common) for file in each.files)
        return Ranges(profiles), replace(samples[0], files=tuple(files))

    def decoder(self, options: Options) -> Decoder | None:
        if options.context is None:
            return None
        dims = read_dims(options.dims, self.inputs)
        return find_decoder(self.graph, self.inputs, options.context, dims)

    def _for_a_decoder(self, decoder: Decoder, given: Given, samples: Samples) -> Ranges:
        wanted = context_profiles(decoder, given, self._fault_in)
        try:
            return Ranges({name: self._profile(each, samples) for name, each in wanted.items()})
        except OptionError as error:
            raise OptionError(f"With a context of {decoder.entry.context}: {error}") from error

    def _given(self, options: ProfileOptions) -> Given:
        return Given(
            read_dims(options.dims, self.inputs),
            read_ranges("shapes", options.shapes, self.graph),
            read_ranges("shape_values", options.shape_values, self.graph),
        )

    def _profile(self, given: Given, samples: Samples) -> ProfileRanges:
        try:
            inputs = input_ranges(self.graph, self.inputs, given, samples)
        except NoInputRange as lack:
            if not (given.dims or given.shapes) and find_caches(self.graph):
                raise OptionError(
                    "The model is a decoder with a cache, whose inputs have no ranges. Give the "
                    "length of its longest sequence (context= in Python):\n  --context 512"
                ) from None
            raise ask_for_ranges(lack.inputs, self.inputs, given, self._fault_in) from None
        sizes = self._sizes(given, samples)
        inputs = sizes.fitted_to_grids(inputs) if samples else inputs
        return derive_ranges(self.graph, self.inputs, inputs, sizes, self.operators)

    def _sizes(self, given: Given, samples: Samples) -> DataSizes:
        return DataSizes(self.graph, samples, self.cpu, dict(given.shapes), dict(given.values))

    def _fault_in(self, given: Given) -> str:
        try:
            inputs = input_ranges(self.graph, self.inputs, given, Samples())
        except (NoInputRange, OptionError):
            return "they do not give every input a range"
        probes = follow_points(self.graph, inputs, self._sizes(given, Samples()), self.operators)
        fault = next(filter(None, (first_fault(self.graph, each) for each in probes)), None)
        return f"node '{fault.node.name}' does not take them: {fault.why}" if fault else ""


@contextlib.contextmanager
def _in_profile(name: str) -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        if name:
            raise OptionError(f"profiles.{name}: {error}") from error
        raise

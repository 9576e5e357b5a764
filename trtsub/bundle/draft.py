"""A bundle that is not written yet, which a session opens all the same."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from trtsub.bundle.manifest import Manifest, ProgramEntry, SegmentEntry
from trtsub.feeds import Port


@dataclass(frozen=True)
class Draft:
    manifest: Manifest
    # The folder of the weights.
    path: Path
    files: Mapping[str, bytes | Path]

    @property
    def weights(self) -> Path:
        return self.path

    def read(self, name: str) -> bytes:
        file = self.files[name]
        return file if isinstance(file, bytes) else file.read_bytes()

    def check_unchanged(self) -> None:
        """Nobody else knows its files."""

    def release_pages(self) -> None:
        """It maps none."""

    def only(self, segment: SegmentEntry) -> "Draft":
        """One segment as a whole model."""
        inputs, outputs = (
            [Port(name=n, type="", dtype=self.manifest.tensors[n].dtype, shape=None) for n in names]
            for names in (segment.inputs, segment.outputs)
        )
        program = ProgramEntry(inputs=segment.inputs, outputs=segment.outputs, segments=[segment])
        changes = {"inputs": inputs, "outputs": outputs, "program": program}
        names = filter(None, (segment.source, segment.plan, segment.original))
        files = {name: self.files[name] for name in names}
        return replace(self, manifest=self.manifest.model_copy(update=changes), files=files)

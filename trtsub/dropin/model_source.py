"""The model that a session was opened on: a file or bytes, and the folder of its external data."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtsub.errors import ModelError, printable
from trtsub.store.files import digest_of

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


@dataclass(frozen=True)
class ModelSource:
    content: Path | bytes
    data_folder: Path
    # That of `content` when the session opened it.
    digest: str
    # For messages. It is the file's path, since exporters call every model's file model.onnx.
    name: str

    @staticmethod
    def of(model: Path | bytes, session_options: Any, bundle: Path | None) -> "ModelSource":
        content = model if isinstance(model, bytes) else model.absolute()
        folder = Path.cwd() if isinstance(content, bytes) else content.parent
        # ONNX Runtime raises for an entry that is not set.
        with contextlib.suppress(RuntimeError):
            if session_options and (
                given := session_options.get_session_config_entry(_DATA_FOLDER)
            ):
                folder = Path(given).absolute()
        digest, path = digest_of(content), bundle or content
        if isinstance(path, bytes):
            return ModelSource(content, folder, digest, f"model-{digest[:8]}.onnx")
        short = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        return ModelSource(content, folder, digest, printable(str(short)))

    def bundle_path(self, folder: Path) -> Path:
        return folder / f"{Path(self.name).stem[:50]}.trtsub"

    def for_compile(self) -> Any:
        """The model in a form that `trtsub.compile` takes."""
        if digest_of(self.content) != self.digest:
            raise ModelError("its file has changed since the session opened it")
        usual = self.content.parent if isinstance(self.content, Path) else Path.cwd()
        if self.data_folder == usual:
            return self.content
        import onnx

        from trtsub.frontend.model_files import read_model

        onnx.load_external_data_for_model(proto := read_model(self.content), str(self.data_folder))
        return proto

    def has_files(self, digests: Mapping[str, str]) -> bool:
        """Whether the model's files have these digests, which are a manifest's `model_files`."""
        data = ((self.data_folder / name, each) for name, each in digests.items() if name)
        is_same_file = digests.get("") == self.digest
        return is_same_file and all(p.is_file() and digest_of(p) == each for p, each in data)

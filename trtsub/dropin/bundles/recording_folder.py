"""The folder that a model is recorded in: its name, its copy of the model, and who may read it."""

import itertools
import os
import re
import shutil
import warnings
from collections.abc import Collection
from pathlib import Path

from filelock import FileLock

from trtsub.dropin.model_source import ModelSource
from trtsub.errors import Error, FallbackWarning, OptionError, printable

MODEL, SAMPLES = "model.onnx", "samples"
# It holds the path of the model's file, by which new weights for the same model are recognized.
_SOURCE = "source.txt"
# Only the process that holds the lock writes here, so what is found in it was left by a kill.
DRAFT = ".draft"
# The names that exporters give to every model, and to the folders around it.
_ANY_MODEL = re.compile(r"(?i)(^|[_.-])(model|encoder|decoder)($|[_.-])")
_ANY_FOLDER = re.compile(r"(?i)onnx|snapshots|v?\d+|[0-9a-f]{32,}")


def locked(folder: Path) -> FileLock:
    """Any process that changes the recording holds this."""
    return FileLock(folder / ".lock")


def folder_for(model: ModelSource, parent: Path, in_use: Collection[Path] = ()) -> Path:
    """The model's folder, with its present weights. It has a number if others share its name.

    The folders `in_use` belong to other models that this process has open, perhaps from one path.
    """
    parent.mkdir(parents=True, exist_ok=True)
    stem = _stem(model)
    for number in itertools.count(1):
        folder = parent / (stem if number == 1 else f"{stem}-{number}")
        try:
            folder.mkdir(mode=0o700)
        except FileExistsError:
            if not _is_a_recording(folder):
                continue
        with locked(folder):
            remove_draft(folder)
            is_current = _has_files_of(model, folder)
            if is_current or (folder not in in_use and _is_free_for(model, folder)):
                # Requests are users' data, so no other account may read them.
                folder.chmod(0o700)
                if not is_current:
                    _copy_model(model, folder)
                break
    if number > 1 and isinstance(model.content, Path) and not is_current:
        message = (
            f"'{parent / stem}' holds something else, so {model.name} is recorded in '{folder}'."
        )
        warnings.warn(printable(message), FallbackWarning, stacklevel=2)
    return folder


def remove_draft(folder: Path) -> None:
    shutil.rmtree(folder / DRAFT, ignore_errors=True)


def _stem(model: ModelSource) -> str:
    """The file's name, after that of a folder if it is one like model.onnx."""
    words = ["model"]
    if isinstance(path := model.content, Path):
        words = [path.stem]
        folders = itertools.takewhile(lambda each: each != Path.cwd(), path.parents)
        telling = (each.name for each in folders if not _ANY_FOLDER.fullmatch(each.name))
        if _ANY_MODEL.search(path.stem) and (name := next(telling, "")):
            # Hugging Face's cache calls a model's folder models--OWNER--NAME.
            words.insert(0, name.rpartition("--")[2][:50])
    return re.sub(r"[^\w.-]", "_", "-".join(words))[:100].lstrip(".") or "model"


def _is_a_recording(folder: Path) -> bool:
    """Or one that another process has only begun."""
    if not folder.is_dir():
        return False
    has_files = any(not each.name.startswith(".") for each in folder.iterdir())
    return (folder / SAMPLES).is_dir() or not has_files


def _has_files_of(model: ModelSource, folder: Path) -> bool:
    from trtsub.frontend.loading import digests_of_files

    try:
        return model.has_files(digests_of_files(folder / MODEL))
    except (Error, OSError):
        return False


def _is_free_for(model: ModelSource, folder: Path) -> bool:
    """Whether it has no model, or earlier weights from the same path, whose samples still fit."""
    from trtsub.frontend.model_files import read_model

    if not (folder / MODEL).exists():
        return not any((folder / SAMPLES).glob("*"))
    source, path = folder / _SOURCE, model.content
    if not (
        isinstance(path, Path) and source.exists() and source.read_bytes() == os.fsencode(path)
    ):
        return False

    def inputs(file: Path) -> list[object]:
        graph = read_model(file).graph
        weights = {each.name for each in graph.initializer}
        return [(each.name, each.type) for each in graph.input if each.name not in weights]

    return inputs(folder / MODEL) == inputs(path)


def _copy_model(model: ModelSource, folder: Path) -> None:
    from trtsub.frontend.loading import external_files
    from trtsub.frontend.model_files import read_model

    draft, content = folder / DRAFT, model.content
    data = external_files(read_model(content))
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in data):
        raise OptionError("its external data lies outside its folder")
    try:
        draft.mkdir()
        if isinstance(content, bytes):
            (draft / MODEL).write_bytes(content)
        else:
            shutil.copyfile(content, draft / MODEL)
        for name in data:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(model.data_folder / name, draft / name)
        if not _has_files_of(model, draft):
            raise OptionError("its file has changed since the session opened it")
        (folder / SAMPLES).mkdir(exist_ok=True)
        if isinstance(content, Path):
            (folder / _SOURCE).write_bytes(os.fsencode(content))
        for name in *data, MODEL:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(folder / name)
    finally:
        remove_draft(folder)

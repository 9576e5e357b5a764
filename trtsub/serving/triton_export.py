"""Writes a bundle into a Triton model repository, over nothing but an earlier export."""

import logging
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trtsub.bundle.reading import Bundle
from trtsub.bundle.writing import publish, replaceable_files, staging
from trtsub.errors import OptionError, printable
from trtsub.serving.row_mixing import why_not_to_join
from trtsub.serving.triton_config import BUNDLE_FOLDER, config_text
from trtsub.store.files import is_as_written, write_stamped

_CONFIG, _SOURCE, _BUNDLE = "config.pbtxt", "1/model.py", f"1/{BUNDLE_FOLDER}"
_COMMAND = "trtsub export"
_SOURCE_TEXT = "from trtsub.serving.triton_model import TritonPythonModel\n"
# Triton 2.51's Python backend gives a model's path to a shell unquoted, then reads it as ASCII.
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_UNUSABLE_IN_A_PATH = re.compile(r"[^\w./+,:=@%-]", re.ASCII)
_log = logging.getLogger("trtsub")


def export(
    bundle: Bundle,
    repository: Path,
    name: str | None,
    batch: bool,
    instances: int,
    load_options: Mapping[str, Any],
) -> Path:
    """Returns the model's folder."""
    config = config_text(bundle.manifest, batch, instances, load_options)
    if batch and (why := why_not_to_join(bundle, load_options.get("op_libraries"))):
        raise OptionError(f"This bundle cannot batch: {printable(why)}. Leave out --batch.")
    if repository.exists() and not repository.is_dir():
        raise OptionError(f"'{repository}' is a file, and a model repository is a folder.")
    folder = repository / _model_name(name, bundle.path)
    _check_is_ours(folder)
    is_new = not (folder.exists() or folder.is_symlink())
    try:
        (folder / _SOURCE).parent.mkdir(parents=True, exist_ok=True)
        # It comes first, so that what a killed export leaves is known for ours.
        write_stamped(folder / _SOURCE, _SOURCE_TEXT, _COMMAND)
        with staging(folder / _BUNDLE) as copy:
            for file in bundle.manifest.files:
                (copy / file).write_bytes(bundle.view(file))
            publish(copy, bundle.manifest, folder / _BUNDLE)
        write_stamped(folder / _CONFIG, config, _COMMAND)
    except BaseException:
        # Half a model would keep the whole server from starting.
        if is_new:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    # It is no error, since the server may see the repository at another path.
    if found := _UNUSABLE_IN_A_PATH.search(folder.absolute().as_posix()):
        _log.warning(
            "Triton may not load a model whose path has %r. Mount or move the repository to a "
            "path without one.",
            found[0],
        )
    return folder


def _model_name(given: str | None, bundle: Path) -> str:
    name = bundle.absolute().name.removesuffix(".trtsub") if given is None else given
    if not _NAME.fullmatch(name.strip()):
        raise OptionError(
            f"Triton cannot load a model named '{printable(name)}'. Give a --name of ASCII "
            "letters, digits and '_', with '.' and '-' allowed after the first."
        )
    return name.strip()


def _check_is_ours(folder: Path) -> None:
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    files = [path for path in (folder / _CONFIG, folder / _SOURCE) if path.exists()]
    foreign = [path for path in files if not is_as_written(path, _COMMAND)]
    if not is_free and foreign == files:
        raise OptionError(
            f"'{folder}' exists and is not an export of trtsub, so it is left alone. "
            "Choose another --name."
        )
    if foreign:
        raise OptionError(
            f"'{foreign[0]}' has been edited, and exporting again would lose that. "
            "Move it out, or choose another --name."
        )
    replaceable_files(folder / _BUNDLE)

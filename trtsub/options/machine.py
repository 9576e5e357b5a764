"""The options that `compile` and `load` share, since both open the model on this machine."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from trtsub.options import OptionsModel, read_by
from trtsub.options.readers import cache_folder, library_paths, whole_number


class MachineOptions(OptionsModel):
    device: Annotated[int, read_by(whole_number, 0)] = 0
    op_libraries: Annotated[tuple[str, ...], read_by(library_paths)] = ()
    plugin_libraries: Annotated[tuple[str, ...], read_by(library_paths)] = ()
    # None turns the cache off, which the user asks for with False.
    cache_dir: Annotated[Path | None, read_by(lambda _, value: cache_folder(value))] = Field(
        default_factory=lambda: cache_folder(None)
    )

"""Installs trtsub's session when the process imports ONNX Runtime, and costs others nothing.

Any Python that the program starts runs this, so it imports only the standard library.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType


class _AfterImport:
    """A finder that acts once, after the first of two packages has been imported.

    trtsub is the second, since it must not be installed from within one of its own imports.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(self, name: str, path: object, target: object = None) -> "ModuleSpec | None":
        if name not in ("onnxruntime", "trtsub"):
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_install(module: ModuleType) -> None:
                is_first = self in sys.meta_path
                if is_first:
                    sys.meta_path.remove(self)
                execute(module)
                if is_first:
                    self._install()

            spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec

    def _install(self) -> None:
        try:
            from trtsub.dropin.installing import install_from

            install_from(Path(self._folder))
        except (ImportError, OSError) as error:
            print(f"trtsub: {sys.executable} stays on ONNX Runtime: {error}", file=sys.stderr)


def _run_the_one_that_this_hides() -> None:
    here = Path(__file__).parent
    spec = PathFinder.find_spec(__name__, [each for each in sys.path if Path(each) != here])
    if spec and spec.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    # The name is `trtsub.child.EXEC_VARIABLE`.
    if _folder := os.environ.get("TRTSUB_EXEC"):
        sys.meta_path.insert(0, _AfterImport(_folder))
    _run_the_one_that_this_hides()

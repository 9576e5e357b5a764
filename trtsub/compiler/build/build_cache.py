"""Remembers what the backend said of each source: for this compile, and on disk for later ones."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from trtsub.backends.protocol import BuildSettings, Identity, Outcome
from trtsub.bundle.manifest import Checked
from trtsub.store import Store, own_version

_OUTCOME = TypeAdapter(Outcome)


class BuildCache:
    """Without a `folder`, nothing outlasts the compile."""

    def __init__(self, folder: Path | None, identity: Identity, settings: BuildSettings) -> None:
        self._store = None if folder is None else Store(folder)
        self._outcomes: dict[str, Outcome] = {}
        libraries = (Path(path).read_bytes() for path in settings.plugin_libraries)
        self._context = (
            own_version(),
            identity,
            replace(settings, cache_dir=None, plugin_libraries=(), device=0),
            [hashlib.sha256(each).hexdigest() for each in libraries],
        )

    def key(self, *parts: object) -> str:
        """A key for these parts, this builder, its settings and this version of trtsub."""
        return Store.key(self._context, *parts)

    def outcome(self, key: str) -> Outcome | None:
        if key not in self._outcomes and self._store and (saved := self._store.read(key)):
            self._outcomes[key] = _OUTCOME.validate_json(saved)
        return self._outcomes.get(key)

    def save(self, key: str, outcome: Outcome, plan: Path | None) -> None:
        self._outcomes[key] = outcome
        if self._store and not outcome.may_pass:
            if plan and not outcome.failure:
                self._store.write(Store.key("plan", key), self._store.keep_file(plan).encode())
            self._store.write(key, _OUTCOME.dump_json(outcome))

    def fetch_plan(self, key: str, destination: Path) -> bool:
        digest = self._store and self._store.read(Store.key("plan", key))
        return bool(self._store and digest and self._store.fetch_file(digest.decode(), destination))

    def passed_check(self, key: str) -> Checked | None:
        saved = self._store.read(key) if self._store else None
        return Checked.model_validate_json(saved) if saved else None

    def save_passed_check(self, key: str, checked: Checked) -> None:
        if self._store:
            self._store.write(key, checked.model_dump_json().encode())

    def remembered(self, about: Sequence[object], make: Callable[[], bytes]) -> bytes:
        """`about` is all that decides what `make` gives."""
        key = self.key(*about)
        if not (data := self._store and self._store.read(key)):
            data = make()
            if self._store:
                self._store.write(key, data)
        return data

    def trim(self) -> None:
        if self._store:
            self._store.trim()

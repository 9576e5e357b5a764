"""The one source of new names, for tensors and nodes alike."""

from collections import Counter
from collections.abc import Iterable


class Names:
    """Never gives a name that the model has, or one name for two things."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._suffixes: Counter[str] = Counter()
        self._derived: dict[tuple[str, ...], str] = {}
        self._parts: dict[str, tuple[str, ...]] = {}

    def fresh(self, wanted: str) -> str:
        """A new name that starts with `wanted`. Each call gives another one."""
        name = wanted
        while name in self._taken:
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._taken.add(name)
        return name

    def derived(self, *parts: str) -> str:
        """The same name for the same parts, so that a pass that runs again hits the cache."""
        if parts not in self._derived:
            self._derived[parts] = name = self.fresh("/".join(parts))
            self._parts[name] = parts
        return self._derived[parts]

    def view(self, tensor: str, dtype: str) -> str:
        """A view is another form of a tensor.

        The tensor's writer and its readers each may compute it, and a segment keeps the first.
        """
        return self.derived(tensor, "as", dtype)

    def viewed(self, name: str) -> str | None:
        """The tensor that this is a view of."""
        parts = self._parts.get(name, ())
        return parts[0] if parts[1:2] == ("as",) else None

"""The `profiles` option: the ranges of each optimization profile, by its name."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from trtsub.errors import OptionError, suggestion


@dataclass(frozen=True)
class ProfileOptions:
    dims: Mapping[str, Any] | None = None
    shapes: Mapping[str, Any] | None = None
    shape_values: Mapping[str, Any] | None = None
    samples: Any = None


def read_profiles(option: str, value: Any) -> dict[str, ProfileOptions]:
    known = [each.name for each in fields(ProfileOptions)]
    if not isinstance(value, Mapping) or not all(isinstance(e, Mapping) for e in value.values()):
        raise OptionError(
            f"{option} maps names to ranges, as in {{'decode': {{'dims': {{'sequence': 1}}}}}}."
        )
    for name, given in value.items():
        if not (isinstance(name, str) and name.strip()):
            raise OptionError(f"{option} needs a name for each profile. Got {name!r}.")
        for key in given:
            if key not in known:
                raise OptionError(
                    f"{option}.{name} has the unknown key '{key}'.{suggestion(key, known)} "
                    f"A profile takes: {', '.join(known)}."
                )
    return {name: ProfileOptions(**given) for name, given in value.items()}

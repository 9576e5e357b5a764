"""The base of every set of options: those of `compile`, of a profile, and of `load`."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, PlainValidator, ValidationError

from trtsub.errors import OptionError, suggestion


def read_by(reader: Callable[..., object], *arguments: object) -> PlainValidator:
    """Annotates a field with its reader, which gets the option's name, its value and `arguments`.

    A reader returns the value in one spelling, or raises an OptionError.
    """
    return PlainValidator(lambda value, info: reader(info.field_name, value, *arguments))


def refuse_unknown(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise OptionError(
                f"Unknown option '{name}'.{suggestion(name, known)} "
                f"The options are: {', '.join(known)}."
            )


class OptionsModel(BaseModel):
    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True, defer_build=True)

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        """An option that is None has its default."""
        refuse_unknown(given, cls.model_fields)
        try:
            return cls.model_validate({k: v for k, v in given.items() if v is not None})
        except ValidationError as errors:
            # A reader's own error says more than pydantic's list of them.
            raise errors.errors()[0].get("ctx", {}).get("error", errors) from None

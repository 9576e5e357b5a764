"""The built-in converters, in the order that they are tried."""

from trtsub.backends.protocol import Limits
from trtsub.converters.base import Converter
from trtsub.converters.zeros import AddZeros


def built_in(limits: Limits) -> list[Converter]:
    return [AddZeros()]

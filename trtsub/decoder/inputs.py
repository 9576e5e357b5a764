"""Tells apart a decoder's inputs other than its caches: tokens, states and an encoder's outputs."""

import re
from collections.abc import Mapping, Sequence

from trtsub.analysis.lookups import table_lengths
from trtsub.errors import OptionError
from trtsub.ir.index import Graph
from trtsub.requests.feeds import Port

_OF_THE_ENCODER = re.compile("(?i)encoder|encoded|cross|memory")
_OF_THE_PAST = re.compile("(?i)past|key|value|state|cache")
# The words by which the name of a state's output differs from that of its input.
_WORDS_OF_TIME = re.compile(
    r"(?i)past_key_values|past|present|prev|next|new|(?<![a-z])(in|out)(put)?\b|[\W_]"
)


def find_states(graph: Graph, ports: Sequence[Port], caches: Mapping[str, str]) -> dict[str, str]:
    """Maps each output that is a state, such as a recurrent layer's, to its input in the next step.

    The graph does not pair them. So they go by name, or by position beside the caches.
    """
    present, past = next(iter(caches.items()))
    offset = graph.outputs.index(present) - graph.inputs.index(past)
    # The first output is the logits, which may have the shape of the embeddings.
    free = {n: name for n, name in enumerate(graph.outputs) if n and name not in caches}
    states = {}
    for port in ports:
        if _OF_THE_ENCODER.search(port.name) or "mask" in port.name.lower() or not port.shape:
            continue
        named = [
            e
            for e in free.values()
            if _WORDS_OF_TIME.sub("", e) == _WORDS_OF_TIME.sub("", port.name)
        ]
        in_order = free.get(graph.inputs.index(port.name) + offset)
        output = named[0] if named else in_order if _OF_THE_PAST.search(port.name) else None
        if output is None or graph.tensor(output).dtype != port.dtype:
            continue
        if graph.tensor(output).rank not in (None, len(port.shape)):
            continue
        if (copy := graph.producer(output, "Identity")) and copy.inputs[0] == port.name:
            continue
        if not all(isinstance(size, int) for size in port.shape[1:]):
            raise OptionError(
                f"'{output}' replaces '{port.name}' in each step, and its size varies, but it is "
                "no cache that only grows. context does not cover that. Give dims instead, and "
                'tell a sequence what is carried, as in session.sequence({"present.*": "past.*"}).'
            )
        states[output] = port.name
    return states


def token_input(graph: Graph, ports: Sequence[Port]) -> Port:
    """The ids of the new tokens, or their embeddings."""
    fitting = [
        port
        for port in ports
        if len(port.shape or ()) in (2, 3)
        and not re.search("(?i)mask|position|type", port.name)
        and not _OF_THE_ENCODER.search(port.name)
    ]
    if not fitting:
        raise OptionError(
            "context needs an input of [batch, tokens], or of embeddings, and this model has none. "
            "Give dims or profiles instead."
        )
    tables = table_lengths(graph)
    return max(fitting, key=lambda port: tables.get(port.name, 0))


def from_the_encoder(ports: Sequence[Port], tokens: Port) -> list[str]:
    """An encoder's states, their mask, and the keys and values of cross-attention.

    Whatever their names, the states have another length than the tokens, and the mask shares it.
    """

    def length(port: Port) -> int | str | None:
        return [*(port.shape or ()), None, None][1]

    def is_the_encoders(port: Port) -> bool:
        rank, is_real = len(port.shape or ()), "float" in port.dtype
        if _OF_THE_ENCODER.search(port.name):
            return True
        if re.search("(?i)mask|position", port.name) or not is_real:
            return False
        if rank == 3:
            return length(port) not in (None, length(tokens))
        return rank == 4 and bool(_OF_THE_PAST.search(port.name))

    sources = {length(e) for e in ports if len(e.shape or ()) == 3 and is_the_encoders(e)}
    sources -= {None, length(tokens)}
    return [
        port.name
        for port in ports
        if is_the_encoders(port) or (len(port.shape or ()) == 2 and length(port) in sources)
    ]

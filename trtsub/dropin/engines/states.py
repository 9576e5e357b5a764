"""The states of a drop-in session's engines, and the changes between them."""

from enum import StrEnum


class State(StrEnum):
    """ONNX Runtime answers in all but ON_TRIAL and SERVING. A compile may run beside any state
    from which a new bundle can come.
    """

    WAITING = "there is no bundle yet, and requests are kept for a compile"
    FOUND = "a bundle is at hand, and loads once no fork can follow"
    ON_TRIAL = "engines answer a request only after they have agreed with ONNX Runtime on it"
    SERVING = "engines answer, and some requests are replayed"
    SLOWER = "the engines are loaded, but ONNX Runtime is quicker"
    FAILED_CHECK = "the engines gave wrong answers as they loaded, and no others will come"
    GAVE_UP = "no engines will come"
    CLOSED = "the session is closed"

    def may_become(self, other: "State") -> bool:
        return other in _TRANSITIONS[self]


_LOADED = {State.ON_TRIAL, State.SERVING}
# Engines that are wrong or do not load are dropped. The first state says that another may come.
_DROPPED = {State.WAITING, State.GAVE_UP, State.CLOSED}
_TRANSITIONS = {
    State.WAITING: {State.FOUND, State.GAVE_UP, State.CLOSED},
    State.FOUND: {State.FOUND, State.FAILED_CHECK, *_LOADED, *_DROPPED},
    # In these three, a new bundle that has passed the replay takes the place of the loaded one.
    State.ON_TRIAL: {State.SLOWER, *_LOADED, *_DROPPED},
    State.SERVING: {State.SLOWER, *_LOADED, *_DROPPED},
    State.SLOWER: {*_LOADED, *_DROPPED},
    State.FAILED_CHECK: {State.CLOSED},
    State.GAVE_UP: {State.CLOSED},
    State.CLOSED: set(),
}
# The states in which no engines will ever serve.
FINAL = tuple(state for state, later in _TRANSITIONS.items() if later <= {State.CLOSED})

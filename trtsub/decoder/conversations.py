"""Makes up the steps of a decoder's sequences, each with the cache that the model itself made.

A cache of noise would give attention scores that no real sequence has, and so other errors.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.random import Generator

from trtsub.bundle.manifest import DecoderEntry, Manifest
from trtsub.errors import RequestError
from trtsub.requests.feeds import Port, made_up
from trtsub.values import Array, Feed

# The new tokens of each step of a sequence: a prompt, a token, a later turn, and a token again.
_TURNS = 24, 1, 7, 1
# The last request is as far into the context as a cache of this size reaches.
_MOST_CACHE_BYTES = 100 << 20
# Sums of many more terms differ by their order alone, more than a check allows.
_LONGEST_CACHE = 1 << 15
# The least and the most tokens of the long prompt. Kernels work on tiles of up to 128 or 256.
_LONG_PROMPT = 136, 1040
_SOURCE = 48
# The model samples short pieces side by side, which is quick. Prompts join some of them.
_PIECE, _LONGEST_OWN_PROMPT, _MOST_OWN_PROMPTS, _JUDGED_ROWS = 64, 256, 16, 4
# Where the graph does not tell, every vocabulary is taken to have this many tokens.
_LEAST_VOCABULARY = 10


def conversation(
    manifest: Manifest, run: Callable[[Feed], Feed], on_own_text: bool = False
) -> Iterator[Feed]:
    """`run` gives the original model's outputs, by name. The tokens are random, or its own text."""
    made = _Conversation(manifest, run)
    yield from made.own_prompts(_JUDGED_ROWS) if on_own_text else ()
    yield from made.requests()


def own_prompts(manifest: Manifest, run: Callable[[Feed], Feed], rows: int) -> list[Feed]:
    """Prompts that the model has sampled itself, in that many pieces of 64 tokens."""
    return _Conversation(manifest, run).own_prompts(rows)


def hard_steps(manifest: Manifest, run: Callable[[Feed], Feed], most_tokens: int) -> Iterator[Feed]:
    """For a check: a prompt that spans several tiles of attention's kernels, and a padded batch."""
    return _Conversation(manifest, run).hard_steps(most_tokens)


class _Conversation:
    def __init__(self, manifest: Manifest, run: Callable[[Feed], Feed]) -> None:
        assert manifest.decoder
        self._decoder, self._run, self._ports = manifest.decoder, run, manifest.inputs
        self._random = np.random.default_rng(0)
        self._plain = made_up(manifest.inputs, manifest.opt_points)
        ranges = {
            length: (low, high)
            for each in manifest.ranges
            if each.kind == "shape" and each.name in self._decoder.axes
            for length, low, _, high in zip(
                self._decoder.axes[each.name], *each.points, strict=True
            )
        }
        low, high = ranges.get("source", (1, 1))
        self._source, self._most_new = (
            int(min(max(_SOURCE, low), high)),
            int(ranges.get("new", (1, 1))[1]),
        )
        self._text: Array | None = None
        self._least_batch = int(ranges.get("batch", (1, 1))[0])
        self._batch = int(min(2, ranges.get("batch", (1, 1))[1]))

    def requests(self) -> Iterator[Feed]:
        decoder, state, past = self._decoder, dict[str, Array](), 0
        for turn in _TURNS:
            if (
                new := min(turn, self._most_new, max(1, decoder.context // 4))
            ) + past > decoder.context:
                break
            feed = self._feed(state, new, past)
            # ONNX Runtime's GroupQueryAttention takes a later turn only with a batch of one.
            if past and new > 1 and self._batch > 1 and not self._is_answered(feed):
                feed = self._feed(state, new := 1, past)
            yield feed
            state = self._state_after(feed, self._run(feed), past)
            past += new
        token = sum(state[name].nbytes for name in decoder.caches.values()) // past
        if (longest := min(decoder.context - 1, _MOST_CACHE_BYTES // token, _LONGEST_CACHE)) > past:
            # The first token draws attention as no other does, so it is not repeated.
            positions = [0, *(1 + n % (past - 1) for n in range(longest - 1))]
            state |= {name: state[name].take(positions, 2) for name in decoder.caches.values()}
            yield self._feed(state, 1, longest)

    def hard_steps(self, most_tokens: int) -> Iterator[Feed]:
        decoder = self._decoder
        longest = min(self._most_new, decoder.context - 1)
        if longest > _TURNS[0]:
            wanted = min(max(most_tokens, _LONG_PROMPT[0]), _LONG_PROMPT[1])
            yield self._feed({}, min(longest, wanted), 0, batch=self._least_batch)
        masks = [name for name, axes in decoder.axes.items() if axes[1:] == ["total"]]
        if masks and (new := min(longest, _TURNS[0])) > 1:
            yield (prompt := self._padded(self._feed({}, new, 0), masks, new // 2))
            state = self._state_after(prompt, self._run(prompt), 0)
            yield self._padded(self._feed(state, 1, new), masks, new // 2)

    def own_prompts(self, rows: int) -> list[Feed]:
        """Later steps take their tokens from that text too. A model without ids has none."""
        decoder, fixed = self._decoder, self._decoder.axes[self._decoder.tokens][0]
        if not decoder.logits or self._plain[decoder.tokens].dtype.kind not in "iu":
            return []
        batch = fixed if isinstance(fixed, int) else rows
        text = np.concatenate(
            [self._sampled(first, batch) for first in range(0, rows, batch)], None
        )
        new, prompts = min(_LONGEST_OWN_PROMPT, self._most_new, decoder.context), []
        for start in range(0, len(text), new)[:_MOST_OWN_PROMPTS]:
            self._text = np.roll(text, -start)
            prompts.append(self._feed({}, new, 0, self._least_batch))
        self._text = text
        return prompts

    def _sampled(self, first_row: int, batch: int) -> Array:
        """At temperature 1, from random first tokens. Each row has its own seed."""
        decoder, state, columns = self._decoder, dict[str, Array](), list[Array]()
        randoms = [np.random.default_rng(first_row + row) for row in range(batch)]
        ids = np.array([each.integers(decoder.vocabulary or _LEAST_VOCABULARY) for each in randoms])
        for past in range(min(_PIECE, decoder.context)):
            feed = self._feed(state, 1, past, batch)
            feed[decoder.tokens] = ids[:, None].astype(feed[decoder.tokens].dtype)
            columns.append(ids)
            state = self._state_after(feed, outputs := self._run(feed), past)
            logits = outputs[str(decoder.logits)].reshape(batch, -1)[:, : decoder.vocabulary]
            ids = (logits + [each.gumbel(size=logits.shape[1]) for each in randoms]).argmax(1)
        return np.stack(columns, 1)

    def _is_answered(self, feed: Feed) -> bool:
        try:
            return bool(self._run(feed))
        except RequestError:
            return False

    def _state_after(self, feed: Feed, outputs: Feed, past: int) -> Feed:
        carried = self._decoder.carried | ({} if past else self._decoder.first_step)
        held = {name: feed[name] for name in self._decoder.held}
        return held | {carried[name]: outputs[name] for name in carried}

    def _padded(self, feed: Feed, masks: list[str], count: int) -> Feed:
        """The first row starts with that many tokens of padding, as in a batch for generation."""
        for name in masks:
            feed[name] = feed[name].copy()
            feed[name][0, :count] = 0
        return feed

    def _feed(self, state: Feed, new: int, past: int, batch: int | None = None) -> Feed:
        decoder, feed = self._decoder, {}
        lengths = {"batch": batch or self._batch, "source": self._source}
        lengths |= {"new": new, "past": past, "total": past + new}
        for port in self._ports:
            name, axes = port.name, decoder.axes.get(port.name)
            if name in state or axes is None:
                feed[name] = state.get(name, self._plain[name])
                continue
            shape = [each if isinstance(each, int) else lengths[each] for each in axes]
            feed[name] = _input(decoder, self._random, name, port.dtype, shape, past)
        if self._text is not None:
            rows = _PIECE * np.arange(len(ids := feed[decoder.tokens]))[:, None]
            own = self._text.take(rows + past + np.arange(new), mode="wrap")
            feed[decoder.tokens] = own.astype(ids.dtype)
        return feed


def made_up_step(
    decoder: DecoderEntry, ports: Sequence[Port], random: Generator, batch: int, new: int, past: int
) -> Feed:
    """Its caches are noise. `context` must tell the axes of all the `ports`."""
    lengths = {"batch": batch, "new": new, "past": past, "total": past + new, "source": _SOURCE}
    return {
        port.name: _input(decoder, random, port.name, port.dtype, shape, past)
        for port in ports
        for shape in [[e if isinstance(e, int) else lengths[e] for e in decoder.axes[port.name]]]
    }


def with_its_own_cache(feed: Feed, decoder: DecoderEntry, run: Callable[[Feed], Feed]) -> Feed:
    """A made-up request, as the step after a made-up prompt that is as long as its past."""
    past, random = feed[next(iter(decoder.caches.values()))].shape[2], np.random.default_rng(0)
    prompt, step, lengths = dict(feed), dict(feed), {"new": past, "past": 0, "total": past}
    for name, axes in decoder.axes.items():
        dtype, shape = feed[name].dtype.name, list(feed[name].shape)
        if name == decoder.switch or lengths.keys() & axes:
            longer = [lengths.get(str(each), size) for each, size in zip(axes, shape, strict=True)]
            prompt[name] = _input(decoder, random, name, dtype, longer, 0)
            if name not in (decoder.tokens, *decoder.caches.values()):
                step[name] = _input(decoder, random, name, dtype, shape, past)
    try:
        outputs = run(prompt)
    except RequestError:
        return feed
    return step | {name: outputs[present] for present, name in decoder.caches.items()}


def _input(
    decoder: DecoderEntry, random: Generator, name: str, dtype: str, shape: list[int], past: int
) -> Array:
    values = _values(decoder, random, name, dtype, shape, past)
    return np.ascontiguousarray(np.broadcast_to(values, shape), dtype).reshape(shape)


def _values(
    decoder: DecoderEntry, random: Generator, name: str, dtype: str, shape: list[int], past: int
) -> Array | int:
    if name == decoder.switch:
        return past > 0
    if name in decoder.states.values():
        return 0
    if "mask" in name.lower() or (name in decoder.held and len(shape) == 2):
        # One of more than two dimensions is added to the scores.
        return len(shape) <= 2 or "float" not in dtype
    if "float" in dtype:
        return random.standard_normal(shape, np.float32)
    if name == decoder.tokens:
        return random.integers(0, decoder.vocabulary or _LEAST_VOCABULARY, shape)
    return past + np.arange(shape[-1]) if "position" in name.lower() and shape else 0

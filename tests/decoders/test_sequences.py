"""A bundle with a context keeps the cache in its engine, and answers as the plain loop does."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trtsub
from tests.decoders.models import PlainLoop, decoder, group_query, hybrid, merged, tokens
from tests.support import assert_same, normal, reference, runs

LOWEST = np.finfo(np.float32).min
on_the_gpu = pytest.mark.parametrize("decoders", ["tensorrt-rtx"], indirect=True)


def take(steps, plain, ids, within=1e-4, padding=0, **more):
    feed = plain.feed(ids, padding)
    assert_same(steps.run(["logits"], feed), [plain.run(feed | more)], within)


@pytest.mark.parametrize(
    ("proto", "batch", "padding", "by_lengths"),
    [
        (decoder(), 2, 0, True),
        (decoder("padded"), 1, 0, True),
        (decoder("padded"), 2, 3, False),
        (decoder("padded", LOWEST), 2, 3, False),
        (decoder("window", LOWEST, shared=1), 1, 0, False),
        (decoder("alibi", shared=4, depth=4), 1, 0, False),
        (group_query(), 1, 0, True),
    ],
    ids=["causal", "mask of ones", "padded", "padded by lowest", "window", "alibi", "group query"],
)
def test_a_chat_of_two_turns_stays_in_the_engine(decoders, proto, batch, padding, by_lengths):
    plain = PlainLoop(proto, batch)
    with decoders.load(proto, batch) as session, session.sequence() as steps:
        for count in 7, 1, 1, 5, 1:
            take(steps, plain, tokens(batch, count), padding=padding)
        feed = plain.feed(tokens(batch, 2), padding)
        expected = reference(proto, feed | plain.cache)
        assert_same(session.run(None, feed | plain.cache), expected)
        assert_same(steps.run(None, feed), expected)
    assert runs(session) == {"engine_0": (7, 0)}
    assert session.stats()["engine_0"]["profiles"] == {"decode": 3, "prompt": 1, "turn": 3}
    assert decoders.cache["by_lengths"] == (by_lengths and bool(decoders.gpu))
    assert decoders.report.to_dict()["warnings"] == []


def test_beams_rewinds_and_forks_do_not_disturb_each_other(decoders):
    proto = decoder()
    plain = PlainLoop(proto)
    with decoders.load(proto, 3) as session, session.sequence() as steps:
        take(steps, plain, tokens(1, 9))
        for number, rows in enumerate([[0, 0, 0], [2, 0, 0], [0, 1, 2], [1, 2]]):
            steps.reorder(rows)
            plain.cache = {name: each[rows] for name, each in plain.cache.items()}
            take(steps, plain, tokens(len(rows), 1, number))
        other, others = steps.fork(), copy.deepcopy(plain)
        for forgotten, count in (5, 1), (1, 3), (0, 1):
            steps.rewind(forgotten)
            plain.cache = {n: e[:, :, : plain.length - forgotten] for n, e in plain.cache.items()}
            take(steps, plain, tokens(2, count, 5))
        third = other.fork()
        with ThreadPoolExecutor(2) as pool:
            pairs = (other, others), (third, copy.deepcopy(others))
            list(pool.map(lambda pair, seed: take(*pair, tokens(2, 2, seed)), pairs, (6, 7)))
        steps.rewind(plain.length)
        take(steps, PlainLoop(proto), tokens(1, 4))
    assert runs(session) == {"engine_0": (11, 0)}


def test_steps_that_the_engine_cannot_take_run_on_the_cpu_and_come_back(decoders):
    proto = decoder("padded")
    plain = PlainLoop(proto)
    with (
        decoders.load(proto, context=12, fallback="silent") as session,
        session.sequence() as steps,
    ):
        for count in 11, 1, 1, 2:
            take(steps, plain, tokens(1, count))
        assert runs(session) == {"engine_0": (2, 2)}
        steps.rewind(9)
        plain.cache = {name: each[:, :, :6] for name, each in plain.cache.items()}
        take(steps, plain, tokens(1, 1))
        with pytest.raises(trtsub.RequestError, match="The model fails"):
            steps.run(None, plain.feed(np.array([[1000]])))
        with pytest.raises(trtsub.RequestError, match="covers 3 tokens"):
            steps.run(
                None, plain.feed(tokens(1, 1)) | {"attention_mask": np.ones((1, 3), np.int64)}
            )
        take(steps, plain, tokens(1, 1), padding=2)
        take(steps, plain, tokens(1, 1))
    assert runs(session) == {"engine_0": (4, 3) if decoders.gpu else (5, 2)}


def test_rows_of_different_lengths_in_group_query_attention_are_answered(decoders):
    proto = group_query()
    plain = PlainLoop(proto, 2)
    with decoders.load(proto, 2, fallback="silent") as session, session.sequence() as steps:
        take(steps, plain, tokens(2, 4))
        take(steps, plain, tokens(2, 1), padding=1)
    assert runs(session) == {"engine_0": (1, 1)}


def test_a_merged_decoder_holds_what_its_first_step_made_of_the_encoder(decoders):
    proto, states = merged(), normal(1, 6, 32)
    plain = PlainLoop(proto)
    with (
        decoders.load(proto, 2, min_offload=0.95, offload="all") as session,
        session.sequence() as steps,
    ):
        feed = plain.feed(tokens(1, 3)) | {"encoder_states": states.copy()}
        assert_same(steps.run(["logits"], feed), [plain.run(feed)])
        feed["encoder_states"][...] = 0
        take(steps, plain, tokens(1, 1), encoder_states=states)
        steps.reorder([0, 0])
        plain.cache = {name: each[[0, 0]] for name, each in plain.cache.items()}
        for count in 1, 2, 1:
            take(steps, plain, tokens(2, count), encoder_states=states[[0, 0]])
    assert sorted(runs(session).values()) == [(1, 0), (4, 0)]
    assert len(decoders.cache["held"]) == 2 * bool(decoders.gpu)


@on_the_gpu
def test_a_warm_step_replays_one_graph_and_copies_no_cache(decoders):
    proto, calls = decoder(), decoders.gpu.calls
    with decoders.load(proto, precision="fp16") as session:
        for _ in range(2):
            plain = PlainLoop(proto)
            with session.sequence() as steps:
                for count in 5, 1, 1:
                    take(steps, plain, tokens(1, count), 0.03)
                before = calls.copy()
                for seed in range(10):
                    take(steps, plain, tokens(1, 1, seed), 0.03)
            # Five small inputs go up, and the logits come down with the sum that shows an overflow.
            assert calls - before == {
                "upload": 50,
                "launch_graph": 10,
                "download": 20,
                "synchronize": 10,
            }
    # The second sequence takes over the memory of the first, with its graph. The other graph is
    # that of the prompt, whose shape came twice.
    assert calls["begin_capture"] == 2
    assert decoders.cache["room"] == 64


@on_the_gpu
def test_a_nan_that_one_sequence_left_does_not_reach_the_next(decoders):
    proto = decoder("window")
    plain = PlainLoop(proto)
    spoiled = {name: np.full((1, 2, 9, 8), np.nan, np.float32) for name in plain.cache}
    with decoders.load(proto) as session:
        session.run(None, {"input_ids": tokens(1, 1)} | spoiled)
        with session.sequence() as steps:
            take(steps, plain, tokens(1, 2))
    assert runs(session) == {"engine_0": (2, 0)}


@on_the_gpu
def test_wrong_uses_are_refused_and_change_nothing(decoders):
    proto = decoder()
    plain = PlainLoop(proto)
    with decoders.load(proto) as session, session.sequence() as steps:
        with pytest.raises(trtsub.RequestError, match="before its first step"):
            steps.reorder([0])
        take(steps, plain, tokens(1, 3))
        for rows in [1], [], [-1], ["a"], 0:
            with pytest.raises(trtsub.RequestError, match="rows from 0 to 0"):
                steps.reorder(rows)
        for count in 4, -1, 1.5:
            with pytest.raises(trtsub.RequestError, match="from 0 to 3 tokens"):
                steps.rewind(count)
        take(steps, plain, tokens(1, 1))
        with pytest.raises(trtsub.RequestError, match="compiled with context"):
            session.sequence({"present.0.key": "past.0.key"}).rewind(1)


def test_a_recurrent_state_is_carried_beside_the_caches(decoders):
    proto = hybrid()
    names = [each.name for each in proto.graph.input][1:]
    state = PlainLoop(decoder(), 2).cache | {"past.recurrent": np.zeros((2, 1, 50), np.float32)}
    with decoders.load(proto, 2) as session, session.sequence() as steps:
        for count in 3, 1, 2:
            feed = {"input_ids": tokens(2, count)}
            logits, *presents = reference(proto, state | feed)
            assert_same(steps.run(["logits"], feed), [logits])
            steps.reorder([1, 0])
            state = {name: each[[1, 0]] for name, each in zip(names, presents, strict=True)}
        with pytest.raises(trtsub.RequestError, match="cannot forget tokens"):
            steps.rewind(1)
    assert (runs(session), decoders.cache["held"]) == ({"engine_0": (3, 0)}, [])


def test_another_encoder_output_is_used_or_refused(decoders):
    proto, ids = merged(), tokens(1, 3)
    first, second = ({"encoder_states": normal(1, 5, 32, seed=n)} for n in (0, 1))
    with decoders.load(proto) as session, session.sequence() as steps:
        steps.run(["logits"], {"input_ids": ids} | first)
        steps.run(["logits"], {"input_ids": ids[:, :1]} | first)
        with pytest.raises(trtsub.RequestError, match="Open a new sequence"):
            steps.run(["logits"], {"input_ids": ids[:, :1]} | second)
        steps.rewind(4)
        got = steps.run(["logits"], {"input_ids": ids} | second)
        with session.sequence() as fresh:
            assert_same(got, fresh.run(["logits"], {"input_ids": ids} | second))
    assert decoders.cache

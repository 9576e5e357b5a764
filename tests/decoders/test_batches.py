"""Sequences step together, and each gets the answer that it would get alone."""

import copy

import numpy as np
import onnx
import pytest

import trtsub
from tests.decoders.models import PlainLoop, decoder, group_query, hybrid, merged, tokens
from tests.decoders.test_sequences import LOWEST, on_the_gpu
from tests.support import assert_same, normal, reference, runs
from trtsub.backends.openvino import runtime as openvino


class User:
    """A sequence, beside ONNX Runtime's plain loop. It leaves out masks and positions."""

    def __init__(self, session, proto, prompt):
        self.steps, self.plain = session.sequence(), PlainLoop(proto)
        self.run(tokens(1, prompt, seed=prompt))

    def run(self, ids, within=1e-4):
        got = self.steps.run(["logits"], {"input_ids": ids})
        assert_same(got, [self.plain.run(self.plain.feed(ids))], within)

    def rewind(self, count):
        self.steps.rewind(count)
        left = self.plain.length - count
        self.plain.cache = {name: each[:, :, :left] for name, each in self.plain.cache.items()}

    def fork(self):
        other = copy.copy(self)
        other.steps, other.plain = self.steps.fork(), copy.deepcopy(self.plain)
        return other


def step(session, users, seed=0):
    """Returns how many runs of the engine it took."""
    ids, before = [tokens(1, 1, seed + n) for n in range(len(users))], runs(session)["engine_0"][0]
    feeds = [{"input_ids": each} for each in ids]
    answers = session.run_batch([each.steps for each in users], ["logits"], feeds)
    for user, own, got in zip(users, ids, answers, strict=True):
        assert_same(got, [user.plain.run(user.plain.feed(own))], 1e-4)
        assert user.steps.length == user.plain.length
    return runs(session)["engine_0"][0] - before


@pytest.mark.parametrize(
    "proto",
    [
        decoder(),
        decoder("padded", LOWEST),
        decoder("window", shared=1),
        decoder("alibi", shared=4, depth=4),
        group_query(),
        group_query(", local_window_size = 4", sinks=True),
    ],
    ids=["causal", "padded", "window", "alibi", "group query", "sinks"],
)
def test_sequences_of_different_lengths_share_runs(decoders, proto):
    with decoders.load(proto, 3) as session:
        users = [User(session, proto, length) for length in (9, 2, 5, 12, 1)]
        assert [step(session, users[:count]) for count in (2, 3, 5, 5, 1)] == [1, 1, 2, 2, 1]
        assert step(session, users[::-2]) == 1
    assert decoders.report.to_dict()["why_sequences_run_apart"] == ""
    assert decoders.report.to_dict()["warnings"] == []


def test_any_order_of_joins_leaves_forks_rewinds_and_faults(decoders):
    proto, random = decoder("padded"), np.random.default_rng(0)
    with decoders.load(proto, 4, context=24, fallback="silent") as session:
        users = [User(session, proto, 3)]
        for seed in range(150):
            user, action = users[random.integers(len(users))], random.integers(12)
            chosen = [users[n] for n in random.permutation(len(users)) if random.random() < 0.85]
            if action == 0 and len(users) < 6:
                users.append(User(session, proto, int(random.integers(1, 20))))
            elif action == 1 and users[1:]:
                users.remove(user)
                user.steps.close()
            elif action == 2 and len(users) < 6:
                users.append(user.fork())
            elif action == 3 or user.plain.length > 27:
                user.rewind(int(random.integers(user.plain.length + 1)))
            elif action == 4:
                user.run(tokens(1, int(random.integers(1, 4)), seed))
            elif action == 5 and chosen:
                feeds = [{"input_ids": tokens(1, 1)} for _ in chosen]
                feeds[random.integers(len(feeds))] = {"input_ids": np.array([[1000]])}
                with pytest.raises(trtsub.RequestError, match="The model fails"):
                    session.run_batch([each.steps for each in chosen], ["logits"], feeds)
            else:
                step(session, chosen, seed)
    stats = session.stats()["engine_0"]
    # Some steps were past the context, and came back to the engine after a rewind.
    assert stats["fallbacks"].keys() == {"out_of_range"} and stats["engine_runs"] > 100
    assert min(each["length"] for each in stats["missed"]) == 25


def test_a_nan_in_one_cache_reaches_no_other_sequence_and_no_later_one(decoders):
    proto = decoder("window")
    spoiled = {name: np.full((1, 2, 20, 8), np.nan, "f") for name in PlainLoop(proto).cache}
    with decoders.load(proto, 2, fallback="silent") as session:
        user, bad, ids = User(session, proto, 3), session.sequence(), tokens(1, 1)
        bad.run(["logits"], {"input_ids": ids} | spoiled)
        got, _ = session.run_batch([user.steps, bad], ["logits"], [{"input_ids": ids}] * 2)
        assert_same(got, [user.plain.run(user.plain.feed(ids))], 1e-4)
        bad.close()
        later = User(session, proto, 6)
        later.rewind(4)
        assert step(session, [user, later]) == 1


@on_the_gpu
def test_a_warm_step_of_a_batch_allocates_copies_and_captures_nothing(decoders):
    proto, calls = decoder(), decoders.gpu.calls
    with decoders.load(proto, 4) as session:
        users = [User(session, proto, length) for length in (3, 7, 5)]
        for seed in range(3):
            step(session, users, seed)
        before = calls.copy()
        for seed in range(5):
            step(session, users[::-1] if seed % 2 else users, seed)
        assert (calls - before).keys() == {"upload", "launch_graph", "download", "synchronize"}
        # One who joins is copied in, cache by cache, and the others stay where they are.
        users.append(User(session, proto, 2))
        before = calls.copy()
        assert step(session, users) == 1
        assert (calls - before)["copy"] == 4
    assert decoders.cache["by_lengths"]


@on_the_gpu
def test_a_full_gpu_refuses_a_new_sequence_and_the_others_go_on(decoders):
    proto = decoder()
    with decoders.load(proto, 4, fallback="warn") as session:
        users = [User(session, proto, length) for length in (3, 7)]
        decoders.gpu.failures["allocate"] = 100
        with pytest.raises(trtsub.EngineError, match=r"too full for another sequence.* 0.0164 MB"):
            User(session, proto, 3)
        assert step(session, users) == 2
        decoders.gpu.failures.clear()
        assert step(session, users) == 1
    assert decoders.cache["sequence_bytes"] == 4 * 2 * 64 * 8 * 4
    assert runs(session)["engine_0"][1] == 0


def test_states_are_stacked_beside_the_caches(decoders):
    proto, ids = hybrid(), tokens(1, 1)
    with decoders.load(proto, 2) as session:
        sequences = [session.sequence() for _ in range(2)]
        for each, length in zip(sequences, (3, 6), strict=True):
            each.run(None, {"input_ids": tokens(1, length)})
        forks = [each.fork() for each in sequences]
        for _ in range(2):
            answers = session.run_batch(sequences, None, [{"input_ids": ids}] * 2)
            for got, fork in zip(answers, forks, strict=True):
                assert_same(got, fork.run(None, {"input_ids": ids}), 1e-4)
                got[-1][...] = 0
    assert runs(session) == {"engine_0": (8, 0)}


def test_a_model_whose_rows_mix_is_refused(decoders):
    proto = decoder()
    proto.graph.node[-1].output[0] = "raw"
    mixing = "g () => () { top = ReduceMax(raw)  logits = Div(raw, top) }"
    proto.graph.node.extend(onnx.parser.parse_graph(mixing).node)
    with decoders.load(proto, 2) as session:
        users = [User(session, proto, length) for length in (3, 4)]
        with pytest.raises(trtsub.RequestError, match="changes the answers of the others"):
            step(session, users)
        users[0].run(tokens(1, 1))


def test_sequences_that_cannot_share_a_run_take_one_each(decoders):
    proto, ids = merged(), tokens(1, 2)
    feeds = [{"input_ids": ids, "encoder_states": normal(1, n, 32)} for n in (4, 6)]
    with decoders.load(proto, 2, offload="all") as session:
        answers = session.run_batch([session.sequence() for _ in feeds], ["logits"], feeds)
        for got, feed in zip(answers, feeds, strict=True):
            assert_same(got, [PlainLoop(proto).run(feed)], 1e-4)
    assert "encoder" in decoders.report.to_dict()["why_sequences_run_apart"]


def test_wrong_batches_are_refused(decoders):
    proto, feed = decoder(), {"input_ids": tokens(1, 1)}
    with decoders.load(proto, 2) as session, trtsub.load(decoders.bundle) as other:
        one, closed = session.sequence(), session.sequence()
        closed.close()
        for sequences, feeds, message in (
            ([one, one], [feed] * 2, "twice"),
            ([one], [feed] * 2, "1 sequences, and 2 feeds"),
            ([one], feed, "a list"),
            ([one, other.sequence()], [feed] * 2, "this session"),
            ([one, closed], [feed] * 2, "closed"),
            ([one, session.sequence()], [feed, {}], "lacks input"),
        ):
            with pytest.raises(trtsub.RequestError, match=message):
                session.run_batch(sequences, None, feeds)
        assert (one.length, session.run_batch([], None, [])) == (0, [])


def test_only_the_logits_to_keep_are_computed(decoders):
    proto = decoder()
    plain = PlainLoop(proto)
    with (
        decoders.load(proto, context=20, fallback="silent") as session,
        session.sequence() as steps,
    ):
        for count, kept in (9, 1), (4, 2), (2, 5), (3, 0), (6, 2):
            ids = tokens(1, count)
            got = steps.run(["logits"], {"input_ids": ids}, logits_to_keep=kept)
            assert_same(got, [plain.run({"input_ids": ids})[:, -kept:]], 1e-4)
        with pytest.raises(trtsub.RequestError, match="0 for all"):
            steps.run(None, {"input_ids": ids}, logits_to_keep=-1)
    assert runs(session) == {"engine_0": (4, 1)}
    graph = onnx.load(decoders.bundle / "engine_0.onnx", load_external_data=False).graph
    writers = {name: node for node in graph.node for name in node.output}
    assert writers[writers["logits"].input[0]].op_type == "Slice"


def with_positions():
    proto = decoder("padded", LOWEST)
    lookup = next(each for each in proto.graph.node if each.output[0] == "at")
    lookup.input[1] = "position_ids"
    given = "g (int64[batch, new] position_ids) => () {}"
    proto.graph.input.extend(onnx.parser.parse_graph(given).input)
    return proto


def test_a_mask_and_positions_that_are_left_out_go_on_from_those_given(decoders):
    proto = with_positions()
    mask, cache = np.array([[0, 0, 1, 1], [1, 1, 1, 1]]), PlainLoop(proto, 2).cache
    positions = np.array([[0, 0, 0, 1], [10, 11, 12, 13]])
    with decoders.load(proto, 2) as session, session.sequence() as steps:
        for count in 4, 1, 2:
            ids = {"input_ids": tokens(2, count)}
            feed = ids | {"attention_mask": mask, "position_ids": positions}
            logits, *presents = reference(proto, feed | cache)
            assert_same(steps.run(["logits"], feed if count == 4 else ids), [logits], 1e-4)
            steps.reorder([1, 0])
            cache = {name: each[::-1] for name, each in zip(cache, presents, strict=True)}
            following = 1 if count == 4 else 2
            mask = np.pad(mask[::-1], [(0, 0), (0, following)], constant_values=1)
            positions = positions[::-1, -1:] + 1 + np.arange(following)
    assert runs(session) == {"engine_0": (3, 0)}


@pytest.mark.parametrize("given", [{"position_ids": [[20]]}, {"attention_mask": [[1, 0, 1, 1]]}])
def test_a_rewind_forgets_the_mask_and_positions_of_its_tokens(decoders, given):
    with decoders.load(with_positions(), 2) as session, session.sequence() as steps:
        steps.run(["logits"], {"input_ids": tokens(1, 3), "position_ids": np.array([[5, 6, 7]])})
        with steps.fork() as untouched:
            steps.run(["logits"], {"input_ids": tokens(1, 1)} | given)
            steps.rewind(1)
            for feed in ({"input_ids": tokens(1, 1, seed)} for seed in range(2)):
                assert_same(steps.run(["logits"], feed), untouched.run(["logits"], feed), 1e-5)


def test_a_mask_of_only_the_new_token_is_refused(decoders):
    proto = group_query()
    with decoders.load(proto, 2) as session:
        users, feed = [User(session, proto, 4) for _ in range(2)], {"input_ids": tokens(1, 1)}
        feeds = [feed, feed | {"attention_mask": np.ones((1, 1), int)}]
        with pytest.raises(trtsub.RequestError, match=r"Sequence 1 .* covers 1 tokens, .* are 5"):
            session.run_batch([each.steps for each in users], ["logits"], feeds)
        assert step(session, users) == 1


@on_the_gpu
def test_a_new_group_takes_the_free_rows_beside_an_idle_sequence(decoders):
    proto, calls = decoder(), decoders.gpu.calls
    with decoders.load(proto, 4) as session:
        idle, *leaving = (User(session, proto, 3) for _ in range(4))
        step(session, [idle, *leaving])
        for each in leaving:
            each.steps.close()
        users = [User(session, proto, 2) for _ in range(4)]
        step(session, users[:1])
        before = calls["allocate"]
        assert step(session, users[1:]) == 1
        assert calls["allocate"] == before
        idle.run(tokens(1, 1))


@pytest.mark.parametrize("decoders", ["openvino"], indirect=True)
def test_a_reload_by_another_thread_loses_no_prompt(decoders, monkeypatch):
    proto, use = decoder(), openvino._CacheRunner.use

    def use_and_reload(runner, *arguments):
        use(runner, *arguments)
        runner._engine.reload()

    with decoders.load(proto) as session:
        with monkeypatch.context() as patch:
            patch.setattr(openvino._CacheRunner, "use", use_and_reload)
            user = User(session, proto, 3)
        user.run(tokens(1, 1))


def test_positions_in_three_streams_go_on_from_the_largest(decoders):
    proto = decoder()
    next(each for each in proto.graph.node if each.output[0] == "at").input[1] = "summed"
    added = onnx.parser.parse_graph(
        """g (int64[3, batch, new] position_ids) => () {
            first = Constant<value_ints = [0]>()  summed = ReduceSum<keepdims = 0>(position_ids, first) }"""
    )
    proto.graph.input.extend(added.input)
    for node in reversed(added.node):
        proto.graph.node.insert(0, node)
    picture, plain = np.array([[[0, 0, 0]], [[0, 0, 1]], [[0, 1, 0]]]), PlainLoop(proto)
    with decoders.load(proto) as session, session.sequence() as steps:
        feed = {"input_ids": tokens(1, 3), "position_ids": picture}
        assert_same(steps.run(["logits"], feed), [plain.run(feed)], 1e-4)
        feed = {"input_ids": tokens(1, 1)}
        expected = plain.run(feed | {"position_ids": np.full((3, 1, 1), 2)})
        assert_same(steps.run(["logits"], feed), [expected], 1e-4)
    assert decoders.cache and runs(session) == {"engine_0": (2, 0)}

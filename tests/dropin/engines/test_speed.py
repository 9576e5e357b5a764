"""Engines that clearly lose do not serve. The times are planted, so no test depends on the clock."""

import pytest

import trtsub
from tests.dropin.engines.test_replay import always_compared  # noqa: F401
from tests.dropin.test_session import OPTIONS, PROTO, ask, served
from trtsub.dropin.engines import replay
from trtsub.dropin.engines.states import State
from trtsub.dropin.engines.timings import Times, Timings


@pytest.fixture
def times(monkeypatch, bundle):
    """The seconds of a request on engines and on ONNX Runtime, which a test may change."""
    trtsub.compile(PROTO, bundle, shapes={"x": (2, 4)}, **OPTIONS)
    planted = [0.001, 0.001]
    monkeypatch.setattr(replay, "Times", lambda *measured: Times(*planted))
    return planted


@pytest.mark.parametrize(
    ("planted", "options", "expected"),
    [
        ((0.025, 0.020), {}, (7, 3)),
        ((0.025, 0.020), {"offload": "all"}, (10, 0)),
        ((1.03, 1.0), {}, (10, 0)),
        ((60e-6, 20e-6), {}, (10, 0)),
        ((0.010, 0.020), {}, (10, 0)),
    ],
    ids=["a clear loss", "asked for", "a small share", "a small amount", "a win"],
)
def test_who_answers(planted, options, expected, times, bundle):
    times[:] = planted
    with trtsub.InferenceSession(bundle, **options) as session:
        for _ in range(10):
            ask(session, 2)
            session.wait_for_engines()
        assert served(session) == expected
        assert session.stats()["onnxruntime"]["fallbacks"].get("slower", 0) == expected[1]
        assert ("OpenVINOExecutionProvider" in session.get_providers()) == (not expected[1])


def test_a_small_loss_adds_up():
    assert [Times(5e-4, 3e-4).is_a_clear_loss(n) for n in (10, 1000)] == [False, True]


def test_the_verdict_follows_the_traffic(times, bundle, always_compared):  # noqa: F811
    with trtsub.InferenceSession(bundle) as session:
        for times[:], state in (
            ((1, 2), State.SERVING),
            ((2, 1), State.SLOWER),
            ((1, 2), State.SERVING),
        ):
            times[:] = [each / 100 for each in times]
            for _ in range(30):
                ask(session, 2)
                session.wait_for_engines()
            assert session._trtsub.engines.state is state


def test_every_state_can_be_reached_and_closed():
    reached = {State.WAITING}
    for _ in State:
        reached |= {new for old in reached for new in State if old.may_become(new)}
    assert reached == set(State)
    assert all(each.may_become(State.CLOSED) for each in reached - {State.CLOSED})


def test_a_near_tie_is_timed_ever_more_rarely():
    timings, tie, rounds = Timings(), Times(0.001, 0.001), []
    for number in range(100):
        timings.hint(tie, are_serving=True)
        rounds += [number] * bool(timings.left_in_the_round)
        while timings.left_in_the_round:
            timings.add(tie)
    assert rounds == [0, 1, 3, 7, 15, 31, 63, 95]

import numpy as np

from trtsub.errors import RequestError
from trtsub.serving.batching import groups, run_group


def test_only_like_requests_are_joined_and_within_the_limit():
    shapes = (2, 4), (1, 5), (2, 4), (1, 4), (9, 4), (), ()
    assert groups([{"x": np.zeros(each)} for each in shapes], 4) == [
        [0, 2],
        [3],
        [4],
        [1],
        [5],
        [6],
    ]
    assert groups([{"x": np.zeros(1), "y": np.zeros(2)}] * 2, 8) == [[0], [1]]


def test_a_request_that_fails_fails_alone():
    def root(feed):
        if (feed["x"] < 0).any():
            raise RequestError("negative")
        return {"y": np.sqrt(feed["x"])}

    answers = run_group(root, [{"x": np.array([each])} for each in (1, 4, -1, 9)], [1, 2, 3])
    assert (answers[1], str(answers[2]), answers[3]) == ({"y": [2]}, "negative", {"y": [3]})


def test_an_output_that_cannot_be_split_is_computed_for_each():
    feeds = [{"x": np.array([each])} for each in (1, 2)]
    answers = run_group(lambda feed: {"y": feed["x"].sum(keepdims=True)}, feeds, [0, 1])
    assert answers == {0: {"y": [1]}, 1: {"y": [2]}}

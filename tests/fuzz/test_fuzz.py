import numpy as np
import onnx
import pytest

from tests.fuzz.case import answers
from tests.fuzz.graphs import generate
from tests.fuzz.shrinking import shrink
from tests.fuzz.trial import trial


@pytest.mark.parametrize(("lane", "seeds"), [("openvino", range(4)), ("parsed", range(3))])
def test_random_graphs_are_offloaded_and_right(lane, seeds):
    results = [trial(generate(seed), lane) for seed in seeds]
    assert [(each.outcome, each.detail) for each in results] == [("ok", "")] * len(seeds)
    assert sum(each.offloaded for each in results) > 0.8 * sum(each.nodes for each in results)


@pytest.mark.parametrize("seed", range(10))
def test_a_seed_always_gives_the_same_valid_case(seed):
    case, again = generate(seed), generate(seed)
    assert str(case) == str(again)
    np.testing.assert_equal(case.requests, again.requests)
    assert 8 <= len(case.model.graph.node) <= 40
    onnx.checker.check_model(case.model, full_check=True)


def test_shrinking_leaves_only_the_node_at_fault():
    def fails(case):
        answers(case.model, case.requests)
        return any(node.op_type == "MatMul" for node in case.model.graph.node)

    small = shrink(next(filter(fails, map(generate, range(20)))), fails)
    assert [node.op_type for node in small.model.graph.node] == ["MatMul"]

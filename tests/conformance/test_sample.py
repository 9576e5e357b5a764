import random

from tests.conformance.cases import all_cases, check


def test_a_seeded_share_of_the_onnx_node_tests():
    names = random.Random(0).sample(sorted(all_cases()), 120)
    results = list(filter(None, map(check, names)))
    assert {each.name: each.failure for each in results if each.failure} == {}
    assert sum(each.offloaded for each in results) > len(results) / 2 > 30

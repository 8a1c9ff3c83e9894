import pytest

from benchmarks import node_tests


def test_a_sample_of_onnxs_node_tests_gives_correct_bundles():
    pytest.importorskip("tensorrt_rtx")
    outcomes = list(node_tests.run(node_tests.select(sample=40, seed=0)))
    assert len(outcomes) == 40
    assert {each.name: each.problem for each in outcomes if each.problem} == {}
    assert sum(each.engines > 0 for each in outcomes) > sum(each.alone for each in outcomes) > 0

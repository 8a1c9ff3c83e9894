from hypothesis import given, settings
from hypothesis import strategies as st

from seamline.pipeline.precision.search import fewest_to_raise

NODES = {f"n{index}": 1 for index in range(1024)}


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.sets(st.sampled_from(list(NODES)), min_size=1, max_size=4), st.integers(0, 100))
def test_the_result_always_passes_and_with_enough_runs_is_the_fewest(culprits, max_runs):
    runs = []

    def passes(lowered):
        runs.append(lowered)
        return culprits.isdisjoint(lowered)

    raised = fewest_to_raise(NODES, passes, max_runs)
    assert raised >= culprits
    assert len(runs) <= max_runs
    if max_runs >= 20 * len(culprits):
        assert raised == culprits


def test_the_search_gives_up_early_when_every_node_is_at_fault():
    runs = []
    assert fewest_to_raise(NODES, lambda lowered: bool(runs.append(lowered)), 100) == NODES.keys()
    assert len(runs) == 10


def test_where_either_node_will_do_the_cheaper_one_is_raised():
    assert fewest_to_raise({"add": 0, "conv": 2}, lambda lowered: len(lowered) < 2, 10) == {"add"}

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from seamline.partition.boundaries import Link, minimise_boundaries
from seamline.partition.search import Problem, search

seeded = settings(derandomize=True, deadline=None, max_examples=300)


@st.composite
def problems(draw, most_nodes, kinds, fenced):
    count = draw(st.integers(1, most_nodes))
    producers = [draw(st.sets(st.integers(0, n - 1), max_size=3)) if n else set() for n in range(count)]
    edges = [(producer, n) for n, own in enumerate(producers) for producer in sorted(own)]
    fences = draw(st.sets(st.sampled_from(edges), max_size=3)) if edges and fenced else set()
    return Problem([draw(st.integers(0, kinds - 1)) for _ in range(count)], producers, fences)


def is_valid(problem, stage_of):
    kinds = {}
    for node, stage in enumerate(stage_of):
        if kinds.setdefault(stage, problem.kinds[node]) != problem.kinds[node]:
            return False
        if any(stage_of[p] + ((p, node) in problem.fences) > stage for p in problem.producers[node]):
            return False
    return True


def fewest_stages(problem):
    """Tries every assignment of nodes to stages."""

    def extends(prefix, count):
        if len(prefix) == len(problem.kinds):
            return True
        return any(is_valid(problem, [*prefix, s]) and extends([*prefix, s], count) for s in range(count))

    return next(count for count in itertools.count(1) if extends([], count))


def links_of(problem, sizes):
    nodes = range(len(problem.kinds))
    return [Link(n, [c for c in nodes if n in problem.producers[c]], sizes[n]) for n in nodes]


def crossing(links, stage_of):
    return sum(
        link.size for link in links if any(stage_of[c] != stage_of[link.producer] for c in link.consumers)
    )


@seeded
@given(st.one_of(problems(8, 2, fenced=False), problems(7, 3, fenced=True)))
def test_the_count_of_stages_is_that_of_exhaustive_search(problem):
    assert len(search(problem).kinds) == fewest_stages(problem)


@seeded
@given(problems(120, 3, fenced=True))
def test_no_node_runs_before_its_producers_or_across_a_fence(problem):
    stages = search(problem)
    links = links_of(problem, [1 + (n * 7919) % 50 for n in range(len(problem.kinds))])
    for stage_of in (stages.earliest, stages.latest, minimise_boundaries(problem, stages, links)):
        assert is_valid(problem, stage_of)
        assert [stages.kinds[stage] for stage in stage_of] == problem.kinds


@seeded
@given(problems(10, 2, fenced=False), st.lists(st.integers(1, 99), min_size=10, max_size=10))
def test_with_up_to_four_stages_no_other_placement_crosses_fewer_bytes(problem, sizes):
    stages, links = search(problem), links_of(problem, sizes)
    if len(stages.kinds) <= 4:
        placements = itertools.product(*({a, b} for a, b in zip(stages.earliest, stages.latest, strict=True)))
        least = min(crossing(links, each) for each in placements if is_valid(problem, each))
        assert crossing(links, minimise_boundaries(problem, stages, links)) == least


def test_a_long_chain_needs_no_recursion():
    count = 30_000
    problem = Problem([n // 3 % 2 for n in range(count)], [{n - 1} if n else set() for n in range(count)])
    assert len(search(problem).kinds) == count // 3

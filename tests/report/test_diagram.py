from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from seamline.report.diagram import Line, lay_out
from tests.report.reports import ENGINE, chain, reading


def with_reads(report, reads):
    parts = [
        part.model_copy(
            update={"inputs": (*part.inputs, *(reading(f"t{t}") for p, t in reads if p == index))}
        )
        for index, part in enumerate(report.partitions)
    ]
    return report.model_copy(update={"partitions": tuple(parts)})


def test_a_tensor_that_skips_a_partition_gets_a_lane_of_its_own():
    diagram = lay_out(with_reads(chain(), [(2, 1)]))
    assert [row.share for row in diagram.rows] == [0, 0.6, 0.04, 0.36, 0]
    assert [[line for line in row.lines if line.lane] for row in diagram.rows] == [
        [],
        [Line(1, above=False, below=True, touches=True)],
        [Line(1, above=True, below=True, touches=False)],
        [Line(1, above=True, below=False, touches=True)],
        [],
    ]
    assert diagram.consumers["t1"] == ["p1", "p2"]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    st.lists(st.integers(0, 1000), min_size=1, max_size=150),
    st.lists(st.tuples(st.integers(0, 149), st.integers(0, 149)), max_size=40),
)
def test_rows_hold_every_partition_in_order_and_lines_are_unbroken(work, reads):
    report = with_reads(chain([(ENGINE, flops, {}) for flops in work]), [(p, t) for p, t in reads if t < p])
    rows = lay_out(report).rows
    assert tuple(part for row in rows for part in row.partitions) == report.partitions
    assert len(rows) <= 51
    for upper, lower in pairwise(rows):
        leaving = sorted(line.lane for line in upper.lines if line.below)
        assert leaving == sorted({line.lane for line in lower.lines if line.above})

from tests.pipeline.harness import noise, parse


def test_a_slice_with_a_computed_end_and_no_axes_lands_in_the_engine(pipeline):
    model = parse(
        """m (float[N,4] x) => (float[M,4] y) {
            n = Shape<end=1>(x) end = Sub(n, one) [cut] y = Slice(x, one, end) }""",
        one=[1],
    )
    result = pipeline(model, dims={"N": [3, 4, 8]}, min_partition_size=1)
    assert [(each.rule, each.nodes) for each in result.report.rewrites] == [("spell_out_axes", ("cut",))]
    assert (result.report.summary.engines, result.reasons) == (1, {})
    result.check({"x": noise(5, 4)})

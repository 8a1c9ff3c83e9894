import pytest
from typer.testing import CliRunner

from seamline.cli.flags import Flags
from seamline.cli.main import create_app
from seamline.cli.options import combine
from seamline.cli.options_file import beside, read_options
from seamline.cli.ranges import flags_for
from seamline.errors import InvalidOptionsError
from seamline.schema.options import Gates, Options
from tests.cli.commands import seamline

MEANT = {
    "precision": "fp16",
    "dims": {"größe": [1, 4, 8]},
    "shapes": {"0": [3]},
    "gates": {"max_error": 0.001},
}
FILES = {
    "json": '{\n "precision": "FP16",\n "dims": {"größe": [1, 4, 8]},\n "shapes": {"0": [3]},\n'
    ' "gates": {"max_error": 1e-3}\n}\n',
    "yaml": "# Ours\nprecision: FP16  # fast\ndims:\n  größe: [1, 4, 08]\nshapes: {0: [3]}\n"
    "gates:\n  max_error: 1e-3\nvalues:\n  # none yet\n",
    "toml": '# Ours\nprecision = "FP16"\ndims."größe" = [1, 4, 8]\nshapes.0 = [3]\n'
    "[gates]\nmax_error = 1e-3\n",
}
X = {"min": [1, 3], "opt": [2, 3], "max": [8, 3]}


@pytest.mark.parametrize("suffix", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, suffix, encoding, newline):
    path = tmp_path / f"options.{suffix.upper()}"
    path.write_text(FILES[suffix], encoding=encoding, newline=newline)
    assert combine(read_options(path), Flags()) == Options.parse(MEANT)


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("o.yaml", b"precison: fp16", "Did you mean 'precision'"),
        ("o.toml", b"[gates]\nmax_engine = 1", "Did you mean 'max_engines'"),
        ("o.yaml", b"gates: {}\ngates: {max_engines: 1}", "'gates' is given twice"),
        ("o.json", b'{"seed": 1, "seed": 2}', "'seed' is given twice"),
        ("o.json", b'{\n// why\n"seed": 1}', "line 2, column 1. JSON has no comments"),
        ("o.toml", b"\n", "it is empty"),
        ("o.json", b'{"seed": 1,\n}', "comma"),
        ("o.yaml", b"gates:\n  max_engines:\n", "gates.max_engines"),
        ("o.yaml", b"dims:\n  batch: 1:8:32", "dims.batch"),
        ("o.yaml", b"dims:\n\tbatch: 1", "line 2, column 1. Indent YAML with spaces"),
        ("o.yaml", b"seed: !!python/name:os.getcwd", "could not determine a constructor"),
        ("o.yaml", b"- precision", "must hold keys"),
        ("o.toml", b"seed = \n", "line 1"),
        ("o.toml", b"\n# gr\xf6\xdfe", "line 2 is not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, content, complaint):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidOptionsError, match=complaint):
        combine(read_options(tmp_path / name), Flags())


def test_no_break_spaces_count_as_spaces_except_between_quotes(tmp_path):
    (tmp_path / "o.yaml").write_text("exclude_nodes:\n\xa0\xa0-\xa0'a\xa0b'", encoding="utf-8")
    assert read_options(tmp_path / "o.yaml") == {"exclude_nodes": ["a\xa0b"]}


def test_yaml_anchors_and_merges_work(tmp_path):
    path = tmp_path / "o.yml"
    path.write_text("dims:\n  a: &a {min: 1, max: 8}\n  b: {<<: *a, max: 9}\nrewrite: no")
    expected = {"dims": {"a": [1, 8, 8], "b": [1, 9, 9]}, "rewrite": False}
    assert combine(read_options(path), Flags()) == Options.parse(expected)


def test_a_flag_changes_one_place_and_not_its_yaml_aliases(tmp_path):
    (tmp_path / "o.yaml").write_text("dims:\n  a: &a {min: 1, max: 8}\n  b: *a")
    options = combine(read_options(tmp_path / "o.yaml"), Flags(settings=["dims.a.max=9"]))
    assert (options.dims["a"].max, options.dims["b"].max) == (9, 8)


def test_the_file_beside_a_model_is_found_unless_there_are_two(tmp_path):
    model = tmp_path / "net.v2.onnx"
    assert beside(model) is None
    (tmp_path / "net.v2.seamline.toml").touch()
    assert beside(model) == tmp_path / "net.v2.seamline.toml"
    (tmp_path / "net.v2.seamline.yaml").touch()
    with pytest.raises(InvalidOptionsError, match="Remove one"):
        beside(model)


@pytest.mark.parametrize(
    ("flags", "meant"),
    [
        ({"shape": ["x=1x3:2x3:8x3", "in:0=1,3"]}, {"shapes": {"x": X, "in:0": [1, 3]}}),
        ({"dim": ["a=8", "b=1:8", "c=1,2,8"]}, {"dims": {"a": 8, "b": [1, 8, 8], "c": [1, 2, 8]}}),
        ({"value": ["size=-1x2"]}, {"values": {"size": [-1, 2]}}),
        (
            {"min_shapes": ["x:1x3,'y:0':1"], "opt_shapes": ["x:2x3"], "max_shapes": ["x:8x3", "y:0:4"]},
            {"shapes": {"x": X, "y:0": {"min": [1], "max": [4]}}},
        ),
        ({"opt_shapes": ["x:1X3,s:scalar"]}, {"shapes": {"x": [1, 3], "s": []}}),
        (
            {"candidate": ["fp16", "int8,exclude_ops=[Sin, Cos], accuracy.min_cosine=0.9"]},
            {
                "candidates": [
                    {"precision": "fp16"},
                    {"precision": "int8", "exclude_ops": ["Sin", "Cos"], "accuracy": {"min_cosine": 0.9}},
                ]
            },
        ),
        ({"fp16": True, "precision": "FP16"}, {"precision": "fp16"}),
        (
            {"backend": ["op-list"], "targets": ["8.9,sm86"]},
            {"backend": "op-list", "targets": ["sm89", "sm86"]},
        ),
        ({"rewrite": False, "max_engines": 0}, {"rewrite": False, "gates": {"max_engines": 0}}),
        ({"settings": ["backend_options.ops=[Relu, Add]"]}, {"backend_options": {"ops": ["Relu", "Add"]}}),
    ],
)
def test_flags_set_options(flags, meant):
    assert combine({}, Flags(**flags)) == Options.parse(meant)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"shape": ["x:1x3"]}, "Write it like x=1x3x224x224"),
        ({"dim": ["batch=1x2"]}, "Write it like batch=8"),
        ({"dim": ["batch=8:1"]}, "min 8 is above max 1"),
        ({"min_shapes": ["x=1x3"]}, "--minShapes cannot read"),
        ({"min_shapes": ["x:1x3"]}, "--maxShapes has no shape for 'x'"),
        ({"fp16": True, "precision": "fp32"}, "both fp16 and fp32"),
        ({"settings": ["seed"]}, "--set cannot read"),
        ({"settings": ["seed=1", "seed.x=1"]}, "'seed' has no keys"),
    ],
)
def test_a_bad_flag_shows_how_to_write_it(flags, complaint):
    with pytest.raises(InvalidOptionsError, match=complaint):
        combine({}, Flags(**flags))


def test_flags_win_over_the_file_key_by_key_and_leave_it_unchanged():
    from_file = {"dims": {"a": 1, "b": 2}, "gates": {"max_engines": 1}}
    options = combine(from_file, Flags(dim=["b=3"], max_error=1))
    assert options == Options.parse({"dims": {"a": 1, "b": 3}, "gates": {"max_engines": 1, "max_error": 1}})
    assert from_file == {"dims": {"a": 1, "b": 2}, "gates": {"max_engines": 1}}


@pytest.mark.parametrize(
    "arguments",
    [
        ("--no-fallback-op", ""),
        ("--no-fallback-op", "Conv", "--no-fallback-op", " , "),
        ("--no-regression-against", ""),
        ("--exclude-op", ""),
        ("--exclude-node", ""),
        ("--backend", ""),
        ("--target", ","),
        ("--export", " "),
        ("--shapes", ""),
    ],
)
def test_an_empty_flag_is_refused_by_name(arguments):
    with pytest.raises(InvalidOptionsError, match=f"{arguments[0]} is empty"):
        CliRunner().invoke(create_app(), ["plan", "net.onnx", *arguments], catch_exceptions=False)


def test_an_empty_flag_is_wrong_usage():
    assert "--no-fallback-op is empty" in seamline("plan", "net.onnx", "--no-fallback-op=", status=2).stderr


def test_set_clears_a_gate_only_when_told_to():
    from_file = {"gates": {"max_engines": 1, "no_fallback_ops": ["Conv"]}}
    with pytest.raises(InvalidOptionsError, match="its value is empty"):
        combine(from_file, Flags(settings=["gates.max_engines="]))
    cleared = combine(from_file, Flags(settings=["gates.max_engines=null", "gates.no_fallback_ops=[]"]))
    assert cleared.gates == Gates()


def test_every_gate_has_a_flag():
    assert Gates.model_fields.keys() - {"regression"} <= Flags.__dataclass_fields__.keys()


@pytest.mark.parametrize(
    ("example", "flags"),
    [
        ({"dims": {"batch": {"min": 1, "opt": 8, "max": 32}, "n": 4}}, "--dim batch=1:8:32 --dim n=4"),
        ({"shapes": {"x": [1, 3]}}, "--shape x=1x3"),
        ({"values": {"a; b": {"min": [1, 1], "max": [9, 9]}}}, "--value 'a; b=1x1:9x9'"),
    ],
)
def test_an_errors_example_of_ranges_is_spelled_as_flags(example, flags):
    assert flags_for(example) == flags

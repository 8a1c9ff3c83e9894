import json

import pytest
from fastapi.exceptions import RequestValidationError
from hypothesis import given, settings
from hypothesis import strategies as st

from seamline.api import bodies
from seamline.errors import InvalidOptionsError
from seamline.schema.options import Options
from tests.api.project import MODEL, OPTIONS, problem
from tests.service import running_service


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with running_service(tmp_path_factory.mktemp("service"), workers=0) as service:
        yield service.http


@pytest.fixture(scope="module")
def job(http):
    return {"model_id": http.post("/v1/models", content=MODEL).json()["id"], **OPTIONS}


def keys(count, value=1):
    return dict.fromkeys(map(str, range(count)), value)


EXCESSES = {
    "list": ({"exclude_ops": [1] * 1_000_000}, "exclude_ops: it has more than 50,000 items"),
    "one_too_many": ({"exclude_ops": ["Sin"] * 50_001}, "exclude_ops: it has more than 50,000 items"),
    "inner_list": ({"shapes": {"x": {"min": [1] * 50_001}}}, "shapes.x.min: it has more than 50,000"),
    "under_unknown_key": ({"what": [{}] * 200_000}, "what: it has more than 50,000 items"),
    "map": ({"profiles": [{"dims": keys(10_001)}]}, "profiles.0.dims: it has more than 10,000 keys"),
    "unknown_keys": (keys(200_000), "The body has more than 10,000 keys"),
    "maps_together": ({"profiles": [{"dims": keys(9000)}] * 3}, "25,000 keys in all"),
    "lists_together": ({"exclude_ops": [[1] * 1000] * 1000}, "100,000 keys and values in all"),
    "depth": ({"gates": json.loads("[" * 40 + "]" * 40)}, "gates: lists and maps are nested more than 32"),
    "text": ({"precision": "a" * 40_000}, "has more than 32,768 bytes"),
    "escapes": ({"precision": '"' * 40_000}, "has more than 32,768 bytes"),
    "key": ({"a" * 40_000: 1}, "has more than 32,768 bytes"),
}


@pytest.mark.parametrize("name", EXCESSES)
def test_every_body_past_a_limit_is_refused_with_the_limit(name, http, job):
    fields, message = EXCESSES[name]
    for route, code in (("/v1/jobs", "invalid_options"), ("/v1/uploads", "invalid_input")):
        detail = problem(http.post(route, json=job | fields), 422, code)
        assert message in detail
        assert len(detail) < 200


def test_a_job_at_the_limits_is_accepted(http, job):
    fields = {"exclude_ops": ['[{"a": 1, ' * 5] * 50_000, "exclude_nodes": ["*" + "n" * 32_765]}
    answer = http.post("/v1/jobs", json=job | fields)
    assert answer.status_code == 202
    assert answer.json()["options"].items() >= fields.items()


@pytest.mark.parametrize(
    "fields",
    [
        {"exclude_ops": [1] * 50_000},
        {"dims": keys(10_000, "wrong")},
        {"shapes": {"x" * 30_000: [-1] * 1000}},
        {"labels": keys(10_000, [])},
        {"targets": ["x" * 30_000]},
        {"x" * 30_000: 1},
        {"backend_options": {"ops": [1] * 50_000}},
    ],
)
def test_an_error_stays_small_however_much_is_wrong(fields, http, job):
    assert len(problem(http.post("/v1/jobs", json=job | fields), 422, "invalid_options")) < 1000


def test_the_document_states_the_limits(http):
    fields = http.get("/openapi.json").json()["components"]["schemas"]["JobRequest"]["properties"]
    assert (fields["exclude_ops"]["maxItems"], fields["profiles"]["maxItems"]) == (50_000, 16)
    assert (fields["shapes"]["maxProperties"], fields["labels"]["maxProperties"]) == (10_000, 32)


def test_options_without_a_server_have_no_limit_and_one_error_for_a_list():
    assert len(Options.parse({"exclude_ops": ["Sin"] * 200_000}).exclude_ops) == 200_000
    with pytest.raises(InvalidOptionsError, match=r"^exclude_ops\.0: [^:]*$"):
        Options.parse({"exclude_ops": [1] * 200_000})


TEXTS = st.text('"\\[]{},: a\n\u00e9\U0001f600')
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
    max_leaves=20,
)


def count(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(count, value.values()))
    return 1 + sum(map(count, value)) if isinstance(value, list) else 1


@settings(derandomize=True, deadline=None, max_examples=150)
@given(VALUES, st.sampled_from([None, 2]), st.booleans(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_the_count_before_parsing_is_exact(value, indent, escaped, encoding):
    document = {"key": value}
    body = json.dumps(document, indent=indent, ensure_ascii=escaped).encode(encoding)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "_CHUNK", 3)
        patch.setattr(bodies, "MAX_VALUES", count(document))
        assert bodies.parse(bytearray(body)) == document
        patch.setattr(bodies, "MAX_VALUES", count(document) - 1)
        with pytest.raises(RequestValidationError, match="keys and values in all"):
            bodies.parse(bytearray(body))

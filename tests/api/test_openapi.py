import subprocess
import sys
from pathlib import Path

import jsonschema_rs

from tests.api.project import OPTIONS


def test_every_operation_has_a_name_a_description_and_typed_answers(api):
    document = api.http.get("/openapi.json").json()
    operations = [entry for methods in document["paths"].values() for entry in methods.values()]
    assert len({entry["operationId"] for entry in operations}) == len(operations)
    for entry in operations:
        assert entry["description"]
        assert list(entry["responses"]["4XX"]["content"]) == ["application/problem+json"]
        for status, response in entry["responses"].items():
            schemas = [content.get("schema") for content in response.get("content", {}).values()]
            assert status in ("204", "304") or any(schemas), (entry["operationId"], status)


def test_the_short_ways_to_write_a_job_are_in_its_schema(api):
    components = api.http.get("/openapi.json").json()["components"]
    schema = {"$ref": "#/components/schemas/JobRequest", "components": components}
    job = {"model_id": "x", **OPTIONS, "shapes": {"x": [1, 4]}, "webhook": "https://ci.example.com/"}
    jsonschema_rs.validate(schema, job)
    assert not jsonschema_rs.is_valid(schema, job | {"precison": "fp16"})


def test_schemathesis_finds_no_server_error_and_no_undocumented_answer(api, project, tmp_path):
    model_id, dataset_id, job_id = project.add_model(), project.add_dataset(), project.finished_job()
    # Left to itself it would only meet ids that do not exist. Uploads start a child each, so they get few.
    (tmp_path / "schemathesis.toml").write_text(
        f"""
        [[operations]]
        include-name = ["POST /v1/models", "POST /v1/datasets"]
        generation.max-examples = 2

        [[operations]]
        include-name = "POST /v1/jobs"
        parameters = {{ "body.model_id" = "{model_id}", "body.dataset_id" = "{dataset_id}" }}

        [[operations]]
        include-path-regex = "job_id"
        exclude-method = "DELETE"
        parameters = {{ job_id = "{job_id}", against = "{job_id}", "path.name" = "report.json" }}
        """
    )
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    result = subprocess.run(
        [
            *(Path(sys.executable).with_name("schemathesis"), "run", f"{api.url}/openapi.json"),
            *("--header", f"Authorization: {project.http.headers['authorization']}"),
            *("--checks", checks, "--phases", "fuzzing", "--max-examples", "15", "--seed", "1"),
            *("--generation-database", "none", "--request-timeout", "170", "--no-color"),
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr

import pytest

from seamline.jobs.reuse import claim_key
from seamline.pipeline.source import SOURCE
from seamline.schema.config import PipelineConfig
from seamline.schema.job import WorkerBackend
from seamline.schema.options import Options
from seamline.store.dispatch import steps_queue
from seamline.store.results import Result
from tests.store.fixtures import PROJECT, add_dataset, add_model, enlist, finished, start, submit, worker_of

OTHER_OPTIONS = {
    "shapes": {"x": [1]},
    "dims": {"batch": 2},
    "values": {"k": 3},
    "kind": "plan",
    "backend": "op-list",
    "backend_options": {"ops": []},
    "profiles": [{"dims": {"batch": 4}}],
    "headroom": 3,
    "override_inputs": {"x": {"dtype": "int32"}},
    "targets": ["sm89"],
    "precision": "fp16",
    "calibration_method": "max",
    "calibration_percentile": 99,
    "block_size": 32,
    "dequantize": True,
    "candidates": [{"precision": "fp16"}],
    "tf32": True,
    "allow_narrowing": True,
    "exclude_ops": ["Sin"],
    "exclude_nodes": ["a"],
    "min_partition_size": 2,
    "split_data_dependent": False,
    "require_full": True,
    "rewrite": False,
    "repair_budget": {"builds": 1},
    "tolerance": {"atol": 1},
    "tolerances": {"y": {"rtol": 1}},
    "accuracy": {"min_cosine": 0.9},
    "seed": 1,
    "exports": ["epcontext"],
    "triton": {"instances": 2},
    "gates": {"max_engines": 1},
    "cache": False,
}
WORKER = worker_of(backends=("tensorrt-rtx", "op-list"), versions={"onnx": "1"})


@pytest.fixture
def key(store):
    enlist(store, backends=("tensorrt-rtx", "op-list"))

    def key(project=PROJECT, model=b"model", name="a.onnx", worker=WORKER, config=None, **request):
        job = submit(store, project, model_id=add_model(store, model, project, name).id, **request)
        claim = start(store, job.id, "w1")
        store.results.publish(claim, Result())
        return claim_key(claim, worker, config or PipelineConfig())

    return key


def test_each_ingredient_changes_the_key(store, key):
    assert set(OTHER_OPTIONS) == set(Options.model_fields), "give the new option a value here"
    newer = (WorkerBackend(name="tensorrt-rtx", version="2"),)
    baseline = finished(store, {"report.json": b"{}"})
    changes = [
        {},
        {"project": "speech"},
        {"model": b"retrained"},
        {"dataset_id": add_dataset(store, b"some").id},
        {"dataset_id": add_dataset(store, b"others").id},
        {"calibration_dataset_id": add_dataset(store, b"some").id},
        {"gates": {"no_regression_against": baseline.id}},
        {"worker": WORKER.model_copy(update={"versions": {"onnx": "2"}})},
        {"worker": WORKER.model_copy(update={"backends": newer})},
        {"worker": WORKER.model_copy(update={"device": worker_of(gpu="sm89").device})},
        {"worker": WORKER.model_copy(update={"device": worker_of(gpu="sm90").device})},
        {"config": PipelineConfig(max_fold_bytes=1)},
        *({name: value} for name, value in OTHER_OPTIONS.items()),
    ]
    assert len({key(**change) for change in changes}) == len(changes)
    assert key(cache=False) is None


def test_workers_of_other_source_share_neither_results_nor_builds(key):
    old, new = (WORKER.model_copy(update={"versions": {SOURCE: digest}}) for digest in "ab")
    assert key(worker=old) != key(worker=new)
    assert steps_queue(old) != steps_queue(new)


def test_a_result_without_a_gpu_does_not_answer_a_job_that_has_one(store, key):
    without = key()
    enlist(store, "ada", gpu="sm89")
    assert key() != without


def test_what_cannot_change_the_result_leaves_the_key(key):
    changes = [
        {},
        {"name": "renamed.onnx"},
        {"labels": {"commit": "abc"}, "priority": 5},
        {"precision": "FP32", "backend": ["tensorrt-rtx"], "seed": 0},
        {"worker": worker_of("w2", versions={"onnx": "1"}, slots=4)},
    ]
    assert len({key(**change) for change in changes}) == 1

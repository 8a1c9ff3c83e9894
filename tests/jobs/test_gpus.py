"""A job on a CPU worker, whose TensorRT-RTX engines are executed by workers with simulated GPUs."""

from seamline.schema.report import Report
from tests.jobs.cluster import HERE, running_cluster
from tests.pipeline.harness import noise, parse
from tests.store.fixtures import PROJECT, add_model, submit, wait_for

# Its weights are large enough to travel in a file of their own.
MODEL = parse("g(float[2, 32] x) => (float[2, 32] y) { a = MatMul(x, w)  y = Relu(a) }", w=noise(32, 32))
OPTIONS = {"targets": ["sm86", "sm89"], "min_partition_size": 1}
# The trivial engine, the model's engine and its timing, then the bundle and its timing.
REQUESTS = ["execution", "execution", "timing", "execution", "timing"]


def test_each_target_is_executed_on_a_worker_with_its_gpu(tmp_path):
    """One story, since starting the workers is what takes the time."""
    (shared := tmp_path / "simulation").mkdir()

    def start(gpu):
        program = ["-P", str(HERE / "simulated_worker.py"), str(shared), gpu]
        return cluster.start_worker(program=program, worker_backends=["tensorrt-rtx"])

    def requests(worker):
        lines = [line.split() for path in shared.glob("requests-*") for line in path.read_text().splitlines()]
        return [kind for kind, pid in lines if int(pid) == worker.pid]

    def report_of(job):
        job = cluster.succeeded(job)
        assert job.worker_id == cpu.id
        stored = cluster.store.jobs.artifact(PROJECT, job.id, "report.json")
        return Report.model_validate_json(cluster.store.blobs.read(PROJECT, stored.sha256))

    with running_cluster(tmp_path) as cluster:
        ada, cpu = start("sm89"), start("none")
        model = add_model(cluster.store, MODEL.SerializeToString())

        # A gate waits for the missing GPU, and other jobs go on without it.
        gated = submit(cluster.store, model_id=model.id, gates={"engines_executed": True}, **OPTIONS)
        report = report_of(submit(cluster.store, model_id=model.id, **OPTIONS))
        assert (report.verification.engines_executed, report.verification.level) == (False, "network")
        assert report.verification.detail.endswith("not executed: those for sm86.")
        assert ([each.target for each in report.measurements], requests(ada)) == (["sm89"], REQUESTS)
        assert cluster.job(gated).state == "queued"
        assert cluster.job(gated).waiting_for.endswith("a GPU of compute capability sm86")

        # It comes, and dies while it times an engine.
        (shared / "hold").touch()
        doomed = start("sm86")
        wait_for(lambda: "timing" in requests(doomed) or cluster.job(gated).ended)
        ampere = start("sm86")
        doomed.kill()
        doomed.wait()
        (shared / "hold").unlink()

        report = report_of(gated)
        assert (report.verification.engines_executed, report.verification.level) == (True, "engine")
        assert [(each.target, each.device.name) for each in report.measurements] == [
            ("sm86", "Simulated sm86"),
            ("sm89", "Simulated sm89"),
        ]
        assert (requests(doomed), requests(ampere)) == (REQUESTS[:3], REQUESTS[2:])
        assert (requests(ada), report.repairs, cluster.job(gated).attempts) == (REQUESTS * 2, (), 1)

"""Prometheus metrics. Those of jobs come from the database, so each API process reports the same."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from seamline.errors import UnavailableError
from seamline.store import Store

# By the store's name for each: its label, and its help. No label names a project, a model or a job.
_TOTALS = {
    "jobs_ended": ("state", "Jobs that have ended."),
    "failures": ("code", "Failed jobs."),
    "cache_hits": ("cache", "Look-ups that spared work."),
    "cache_misses": ("cache", "Look-ups that found nothing."),
    "takeovers": ("", "Work that was moved from a lost worker."),
    "wait_seconds": ("capability", "From submission to start."),
    "stage_seconds": ("stage", "Spent in each stage."),
}


class Metrics:
    def __init__(self, store: Store) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Cluster(store))
        self._requests = Counter(
            "seamline_http_requests",
            "Answered by this process.",
            ["method", "route", "status"],
            registry=registry,
        )
        self._seconds = Histogram(
            "seamline_http_request_seconds", "Until the answer's last byte.", ["route"], registry=registry
        )

    def count_request(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests.labels(method, route, status).inc()
        self._seconds.labels(route).observe(seconds)


class _Cluster(Collector):
    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        try:
            found = [*self._queues(), *self._totals()]
        except UnavailableError:
            found = []
        yield GaugeMetricFamily("seamline_database_up", "Whether the database answered.", bool(found))
        yield from found

    def _queues(self) -> list[Metric]:
        by = ["capability"]
        queued = GaugeMetricFamily("seamline_jobs_queued", "Jobs that wait for a worker.", labels=by)
        running = GaugeMetricFamily("seamline_jobs_running", "Jobs that a worker has.", labels=by)
        wait = GaugeMetricFamily(
            "seamline_queue_longest_wait_seconds", "Of the oldest queued job.", labels=by
        )
        for queue in self._store.metrics.queues():
            queued.add_metric([queue.capability], queue.queued)
            running.add_metric([queue.capability], queue.running)
            wait.add_metric([queue.capability], queue.longest_wait_seconds)
        live = self._store.workers.live()
        workers = GaugeMetricFamily("seamline_workers", "Live workers.", labels=["backend"])
        offered = [backend.name for worker in live for backend in worker.backends]
        for name in sorted(set(offered)):
            workers.add_metric([name], offered.count(name))
        return [queued, running, wait, workers]

    def _totals(self) -> Iterator[Metric]:
        counters = self._store.metrics.counters()
        for name, (label, help) in _TOTALS.items():
            kind = SummaryMetricFamily if name.endswith("_seconds") else CounterMetricFamily
            family = kind(f"seamline_{name}", help, labels=[label] if label else [])
            for counter in counters:
                if counter.name != name:
                    continue
                labels = [counter.label] if label else []
                if isinstance(family, SummaryMetricFamily):
                    family.add_metric(labels, counter.count, counter.total)
                else:
                    family.add_metric(labels, counter.count)
            yield family

"""The body of /metrics. docs/monitoring.md lists the series.

Labels hold only names of GPUs and of models that were served, and fixed words: nothing that a client has chosen.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.responses import Response

from edgeserve.api.status import report as status
from edgeserve.daemon.front import Front
from edgeserve.daemon.requests import Tracked

PREFIX = "edgeserve"
# Any further ones are counted together.
MOST_MODELS, OTHER_MODELS = 64, "(other)"
SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)
TOKEN_SECONDS = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 2.5)
Report = dict[str, Any]

# By name: the help, and the path to the figure in a model's status. An engine counts these from its own start.
ENGINE_COUNTERS = {
    "expert_hits": ("Uses of experts that were in RAM.", "store", "hits"),
    "expert_misses": ("Uses of experts that had to be read from the disk.", "store", "misses"),
    "expert_read_bytes": ("Experts read from the disk.", "store", "read_bytes"),
    "expert_read_seconds": ("Time during which experts were being read.", "store", "read_seconds"),
    "drafted_tokens": ("Tokens that were drafted.", "drafts", "drafted"),
    "accepted_draft_tokens": ("Drafted tokens that were accepted.", "drafts", "accepted"),
}
# The same for each of a model's GPUs.
GPU_COUNTERS = {
    "gpu_expert_hits": ("Uses of experts that were in the GPU's cache.", "hits"),
    "gpu_expert_cpu_misses": ("Uses of experts that it lacked, and that the CPU computed.", "cpu_misses"),
    "gpu_expert_uploads": ("Experts uploaded.", "uploads"),
    "gpu_uploaded_bytes": ("Experts uploaded.", "uploaded_bytes"),
}
GPU_GAUGES = {
    "gpu_allocated_bytes": ("What the engine has allocated on the GPU.", "allocated_bytes"),
    "gpu_expert_cache_bytes": ("The size of the GPU's cache of experts.", "cache_bytes"),
}
MODEL_GAUGES = {
    "context_tokens": ("The size of the context.", "context_tokens"),
    "engine_resident_bytes": ("Memory of the engine's process.", "engine", "resident_bytes"),
    "engine_running_requests": ("Requests that the engine is computing.", "engine", "running"),
    "engine_waiting_requests": ("Requests that wait in the engine.", "engine", "waiting"),
    "prompt_cache_engine_tokens": ("Tokens whose KV is in the engine.", "pages", "engine_tokens"),
}


class Metrics(Collector):
    def __init__(self, front: Front) -> None:
        disable_created_metrics()
        self._front, self._registry = front, CollectorRegistry()
        self._report: Report = {}
        self._models: set[str] = set()
        # For each engine and series: the process that was last heard from, and how far that had counted.
        self._heard: WeakKeyDictionary[object, dict[object, tuple[int | None, float]]] = WeakKeyDictionary()
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(name, help, ["model", *labels], PREFIX, registry=self._registry)

        def histogram(name: str, help: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, help, ["model"], PREFIX, registry=self._registry, buckets=buckets)

        self._requests = counter("requests", "Requests that have ended.", "path", "outcome")
        self._prompt = counter("prompt_tokens", "Tokens of prompts, cached ones included.")
        self._cached = counter("cached_prompt_tokens", "Tokens of prompts that did not have to be computed.")
        self._generated = counter("generated_tokens", "Tokens generated.")
        self._restarts = counter("engine_restarts", "Deaths of an engine.")
        self._of_engines = {name: counter(name, help) for name, (help, *_) in ENGINE_COUNTERS.items()}
        self._of_gpus = {name: counter(name, help, "gpu") for name, (help, _) in GPU_COUNTERS.items()}
        self._duration = histogram("request_duration_seconds", "Of requests that were done.", SECONDS)
        self._first = histogram("time_to_first_token_seconds", "Including any wait for the model.", SECONDS)
        self._pace = histogram("time_per_output_token_seconds", "Each request's mean after its first.", TOKEN_SECONDS)
        front.requests.on_end.append(self._count_request)

    async def respond(self, accept: str) -> Response:
        engines = {str(tenant.model.path): tenant.engine for tenant in self._front.host.loaded()}
        self._report = await status.report(self._front)
        self._count_engines(engines)
        encode, content_type = choose_encoder(accept)
        return Response(encode(self._registry), headers={"Content-Type": content_type})

    def collect(self) -> Iterator[Metric]:
        families: dict[str, GaugeMetricFamily] = {}
        # Two files may have one name, and Prometheus refuses a series that comes twice.
        sums: defaultdict[tuple[str, tuple[str, ...]], float] = defaultdict(float)
        for name, help, labels, value in self._gauges():
            if value is not None:
                families.setdefault(name, GaugeMetricFamily(f"{PREFIX}_{name}", help, labels=list(labels)))
                sums[name, tuple(labels.values())] += value
        for (name, values), value in sums.items():
            families[name].add_metric(values, value)
        yield from families.values()

    def _label(self, model: str) -> str:
        if len(self._models) < MOST_MODELS:
            self._models.add(model)
        # A file's name need not be valid UTF-8.
        return model.encode(errors="replace").decode() if model in self._models else OTHER_MODELS

    def _count_request(self, request: Tracked) -> None:
        model, meter = self._label(request.model), request.meter
        self._requests.labels(model, request.path, request.outcome).inc()
        self._prompt.labels(model).inc(meter.prompt_tokens)
        self._cached.labels(model).inc(meter.cached_tokens)
        self._generated.labels(model).inc(meter.generated_tokens)
        if request.outcome == "done":
            self._duration.labels(model).observe(request.seconds)
        if (first := request.seconds_to_first_token) is not None:
            self._first.labels(model).observe(first)
            if meter.generated_tokens > 1:
                self._pace.labels(model).observe((request.seconds - first) / (meter.generated_tokens - 1))

    def _count_engines(self, engines: dict[str, Any]) -> None:
        for report in self._report["embedding_models"]:
            if engine := engines.get(report["path"]):
                self._follow(engine, None, self._restarts.labels(self._label(report["name"])), report["restarts"])
        for report in self._report["models"]:
            model, pid = self._label(report["model"]["name"]), report["engine"]["pid"]
            if engine := engines.get(report["model"]["path"]):
                self._follow(engine, None, self._restarts.labels(model), report["engine"]["restarts"])
                # An engine on a peer is counted there.
                for name, (_, *path) in ENGINE_COUNTERS.items() if pid else ():
                    self._follow(engine, pid, self._of_engines[name].labels(model), _at(report, path))
                for gpu, (name, (_, key)) in product(report["gpus"] if pid else (), GPU_COUNTERS.items()):
                    self._follow(engine, pid, self._of_gpus[name].labels(model, gpu["name"]), gpu[key])

    def _follow(self, engine: object, pid: int | None, series: Counter, count: float) -> None:
        """Adds what is new. An engine that does not answer in time reports 0, which is not a new start."""
        heard = self._heard.setdefault(engine, {})
        last_pid, last_count = heard.get(series, (pid, 0))
        counted = last_count if pid == last_pid else 0
        series.inc(max(0, count - counted))
        heard[series] = pid, max(count, counted)

    def _gauges(self) -> Iterator[tuple[str, str, dict[str, str], float | None]]:
        report, memory = self._report, self._report["memory"]
        yield "build_info", "The version of edgeserve.", {"version": report["version"]}, 1
        yield "ready", "1 once /health answers 200.", {}, report["state"] == "ready"
        yield "open_requests", "Requests that have not ended.", {}, len(self._front.requests.running)
        yield "requests_waiting_for_room", "Those whose model has no room yet.", {}, report["waiting_for_models"]
        yield "memory_resident_bytes", "Of all the server's processes.", {}, memory["resident_bytes"]
        yield "memory_budget_bytes", "What they may hold now.", {}, memory["budget_bytes"]
        yield "memory_bound_bytes", "What --memory allows. Absent without it.", {}, memory["bound_bytes"]
        for gpu in memory["gpus"]:
            yield "gpu_budget_bytes", "What all engines may hold of it now.", {"gpu": gpu["name"]}, gpu["budget_bytes"]
        peers = report["pool"]["peers"] if report["pool"] else []
        for state, is_alive in (("alive", True), ("away", False)):
            yield "peers", "Other members of the pool.", {"state": state}, sum(p["alive"] == is_alive for p in peers)
        yield "memory_lent_bytes", "Lent to peers.", {}, self._front.host.account.lent_bytes
        for each in report["models"] + report["embedding_models"]:
            name = each["model"]["name"] if "model" in each else each["name"]
            yield "model_loaded", "Present while the model is loaded.", {"model": self._label(name)}, 1
        for each in report["models"]:
            model = {"model": self._label(each["model"]["name"])}
            for name, (help, *path) in MODEL_GAUGES.items():
                yield name, help, model, _at(each, path)
            for gpu, (name, (help, key)) in product(each["gpus"], GPU_GAUGES.items()):
                yield name, help, model | {"gpu": gpu["name"]}, gpu[key]
            for tier in ("ram", "ssd"):
                yield "expert_bytes", "Where the experts are.", model | {"tier": tier}, each["store"][f"{tier}_bytes"]
            yield "prompt_cache_ram_bytes", "KV pages in RAM.", model, each["pages"]["ram_bytes"]
            for phase, speed in each["speed"].items():
                for source, value in speed.items():
                    labels = model | {"phase": phase, "source": source}
                    yield "speed_tokens_per_second", "Of one request alone, as in `edgeserve status`.", labels, value
        on_disk = max((each["pages"]["ssd_bytes"] for each in report["models"]), default=None)
        yield "prompt_cache_ssd_bytes", "KV pages on the disk, of all models.", {}, on_disk


def _at(report: Any, path: list[str]) -> float:
    for key in path:
        report = report[key]
    return report

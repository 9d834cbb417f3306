"""One soak: the clients, the troubles and the watch on memory, side by side."""

import math
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial

import httpx

from benchmarks.soak import judge
from benchmarks.soak.dialects import DIALECTS
from benchmarks.soak.nodes import SECONDS_TO_UNLOAD, Node
from benchmarks.soak.records import Census, Exchange, Trouble
from benchmarks.soak.traffic import Conversation, send
from benchmarks.soak.troubles import BLOWS, BURDENS, Kind, dealt
from tests.api.daemons import eventually
from tests.support.lan import alive_peers

LEAVING_SHARE = 0.15
SECONDS_TO_RETRY, SECONDS_BETWEEN_LINES = 2, 60
# A large request may briefly take more than --memory.
SECONDS_OVER_BOUND = 5
SPLIT, PAUSES_FOR_SPLIT = "layers on the peer", 3


class Soak:
    def __init__(self, nodes: Sequence[Node], seed: int) -> None:
        self._nodes, self._seed = {node.name: node for node in nodes}, seed
        self.models = [node.daemon.status()["default_model"] for node in nodes]
        self._over, self._began = threading.Event(), time.monotonic()
        self._codes: set[str] = set()
        self.exchanges: list[Exchange] = []
        self.troubles: list[Trouble] = []
        self.faults: list[str] = []
        self.most_bytes: Counter[str] = Counter()
        # For how many looks each feature was seen at work.
        self.seen: Counter[str] = Counter()

    def fault(self, subject: str, sentence: str | None) -> None:
        if sentence:
            self.faults.append(f"{subject}: {sentence}")
            self._say(f"FAULT {self.faults[-1]}")

    def rest(self, stage: str) -> dict[str, Census]:
        """Each node must answer for each model. It is counted once it has unloaded them, to compare like with like."""
        chance = random.Random(f"{self._seed} {stage}")
        for node in self._nodes.values():
            eventually(partial(self._lists_all_models, node))
            with httpx.Client(trust_env=False) as client:
                for model, dialect in zip(self.models * 2, DIALECTS, strict=False):
                    self._converse(client, node, Conversation(chance, [model], dialect), math.inf, [])
        deadline = time.monotonic() + 4 * SECONDS_TO_UNLOAD
        while any(len(node.family()) > 1 for node in self._nodes.values()) and time.monotonic() < deadline:
            time.sleep(1)
        # That ends the idle connections between the two, which are as many as were last needed at once.
        ash, birch = self._nodes.values()
        birch.host.unplug(unnoticed=True)
        eventually(lambda: not (alive_peers(ash.daemon) or alive_peers(birch.daemon)))
        birch.host.replug()
        eventually(lambda: alive_peers(ash.daemon) and alive_peers(birch.daemon))
        return {name: _least_census(node) for name, node in self._nodes.items()}

    def run(self, seconds: float, clients: int, pause_seconds: float) -> None:
        jobs: list[Callable[[], None]] = [partial(self._be_client, number) for number in range(clients)]
        jobs += [partial(self._make_trouble, kinds, pause_seconds) for kinds in (BLOWS, BURDENS)]
        self._began = time.monotonic()
        with ThreadPoolExecutor(len(jobs) + 1) as threads:
            running = [threads.submit(job) for job in (*jobs, self._watch)]
            try:
                wait(running, seconds, FIRST_EXCEPTION)
            finally:
                self._over.set()
        for job in running:
            job.result()
        time.sleep(max([0, *(each.ended + judge.SECONDS_TO_RECOVER - time.monotonic() for each in self.troubles)]))

    def _lists_all_models(self, node: Node) -> bool:
        return {model["id"] for model in node.daemon.http.get("/v1/models").json()["data"]} >= set(self.models)

    def _be_client(self, number: int) -> None:
        """Every fourth asks the peer. Half of them have the same key, and so share cached prompts."""
        chance, node = random.Random(f"{self._seed} {number}"), self._nodes["birch" if number % 4 == 3 else "ash"]
        models = [self.models[0]] * 2 + [self.models[1], ""]
        with httpx.Client(trust_env=False, headers={"x-api-key": f"team-{number % 2}"}) as client:
            conversation, usual_seconds = Conversation(chance, models), 1.0
            while not self._over.is_set():
                conversation = Conversation(chance, models) if conversation.is_over else conversation
                leave_after = chance.uniform(0.01, usual_seconds) if chance.random() < LEAVING_SHARE else math.inf
                exchange = self._converse(client, node, conversation, leave_after, self.troubles)
                if exchange.reply.ending == "answer":
                    usual_seconds = min(exchange.ended - exchange.began, 2 * usual_seconds)
                is_failed = exchange.reply.ending not in ("answer", "left")
                self._over.wait(SECONDS_TO_RETRY if is_failed else chance.expovariate(1))

    def _converse(
        self, client: httpx.Client, node: Node, conversation: Conversation, leave_after: float, excuses: list[Trouble]
    ) -> Exchange:
        ask, began = conversation.next_ask(), time.monotonic()
        self._codes.add(ask.code)
        exchange = Exchange(ask, send(client, node.daemon.url, ask, leave_after), node.name, began, time.monotonic())
        self.exchanges.append(exchange)
        self.fault(self.name_of(exchange), fault := judge.fault_of(exchange, self._codes, list(excuses)))
        if exchange.reply.ending == "answer" and not fault:
            conversation.take(ask, exchange.reply)
        return exchange

    def name_of(self, exchange: Exchange) -> str:
        ask, seconds = exchange.ask, exchange.began - self._began
        how = f"{'streamed ' * ask.stream}{ask.kind} by {ask.dialect}"
        return f"The {how}, from {ask.model or 'the default'} on {exchange.node} at {seconds:.0f} s"

    def _make_trouble(self, kinds: Sequence[Kind], pause_seconds: float) -> None:
        chance = random.Random(f"{self._seed} {kinds[0].name}")
        for kind in dealt(kinds, chance):
            pause, length = (chance.uniform(0.5, 1.5) * pause_seconds * share for share in (1, kind.length))
            if kinds is BLOWS:
                self._wait_for_split(PAUSES_FOR_SPLIT * pause_seconds)
            if self._over.wait(pause):
                return
            self.troubles.append(trouble := Trouble(kind.name, chance.choice(kind.nodes), time.monotonic()))
            self._say(f"{trouble.node}: {kind.name}" + (f" for {length:.0f} s" if length else ""))
            with kind.strike(self._nodes[trouble.node], random.Random(chance.random())):
                self._over.wait(length)
            trouble.ended = time.monotonic()

    def _wait_for_split(self, seconds: float) -> None:
        """A busy node takes a minute to use its peer again, and until then the peer's loss would cost it nothing."""
        seen, deadline = self.seen[SPLIT], time.monotonic() + seconds
        while self.seen[SPLIT] == seen and time.monotonic() < deadline and not self._over.wait(1):
            pass

    def _watch(self) -> None:
        over_bound, line_due = Counter[str](), time.monotonic() + SECONDS_BETWEEN_LINES
        while not self._over.wait(1):
            counted = {name: node.census() for name, node in self._nodes.items()}
            for name, census in counted.items():
                self.most_bytes[name] = max(self.most_bytes[name], census.resident_bytes)
                over_bound[name] = over_bound[name] + 1 if census.resident_bytes > self._nodes[name].bound_bytes else 0
                if over_bound[name] == SECONDS_OVER_BOUND:
                    self.fault(name, f"it holds {census.resident_bytes:,} bytes, which is over its bound")
            for model in self._nodes["ash"].daemon.status()["models"]:
                self.seen.update(_at_work(model))
            if time.monotonic() > line_due:
                line_due += SECONDS_BETWEEN_LINES
                nodes = "; ".join(f"{name} {describe(census)}" for name, census in counted.items())
                self._say(f"{len(self.exchanges)} requests; {nodes}")

    def _say(self, text: str) -> None:
        print(f"{time.monotonic() - self._began:5.0f} s  {text}", flush=True)


def _least_census(node: Node) -> Census:
    """A link that is being measured takes a thread and a descriptor for a moment."""
    counts = []
    for _ in range(3):
        time.sleep(1)
        counts.append(node.census())
    return Census(*map(min, *counts))


def describe(census: Census) -> str:
    size, descriptors, threads, processes = census
    return f"{size / 1e6:.0f} MB, {descriptors} descriptors, {threads} threads, {processes} processes"


def _at_work(model: dict) -> list[str]:
    signs = {
        SPLIT: model["plan"]["shares"],
        "the engine on the peer": model["plan"]["elsewhere"],
        "experts on SSD": model["store"]["ssd_bytes"],
        "pages on disk": model["pages"]["ssd_bytes"],
        "drafts": model["drafts"]["accepted"],
    }
    return [name for name, sign in signs.items() if sign and model["engine"]["running"]]

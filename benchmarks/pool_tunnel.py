"""What a lease's tunnel costs, with both nodes on loopback: python -m benchmarks.pool_tunnel

The round trip is of ggml's smallest command, from a child of the borrower to the lender's worker. It is set against
the same command on the worker's own socket. Decoding is Granite's, with half of its layers on the worker.
"""

import asyncio
import multiprocessing
import socket
import statistics
import struct
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.wide import granite
from edgeserve.engine.records import EngineOptions, Remote, Sampling
from edgeserve.engine.supervision.supervisor import Engine
from edgeserve.pool.compute.borrower import lease
from edgeserve.pool.compute.lender import lending
from edgeserve.pool.worker.handle import Worker
from tests.support.leases import Budget
from tests.support.pools import NAMES, alive, paired, started, until

HELLO, DEVICE_COUNT = struct.pack("<BQ24x", 14, 24), struct.pack("<BQ", 15, 0)
TRIPS, TOKENS, RUNS, SIZE_BYTES = 3000, 64, 3, 2 * 10**9


def round_trips(connection: socket.socket) -> str:
    seconds = []
    with connection:
        for message, answer_bytes in [(HELLO, 36), *[(DEVICE_COUNT, 12)] * TRIPS]:
            start = time.perf_counter()
            connection.sendall(message)
            assert len(connection.recv(answer_bytes, socket.MSG_WAITALL)) == answer_bytes
            seconds.append(time.perf_counter() - start)
    cuts = statistics.quantiles(seconds[1:], n=100)
    return f"median {cuts[49] * 1e6:.0f} µs, 99th percentile {cuts[98] * 1e6:.0f} µs"


def round_trips_to(endpoint: str) -> str:
    host, port = endpoint.split(":")
    return round_trips(socket.create_connection((host, int(port))))


async def token_seconds(engine: Engine) -> float:
    events = engine.generate([3, 4, 5], Sampling(0, ignore_eos=True), TOKENS)
    times = [time.perf_counter() async for _ in events]
    return (times[-1] - times[1]) / (TOKENS - 1)


def lend(folder: Path, port: int) -> None:
    async def serve() -> None:
        async with started(folder, port=port) as pool, lending(pool, Budget().lend):
            await asyncio.Future()

    asyncio.run(serve())


async def measure(folder: Path, lender: str) -> None:
    worker = await Worker.start(SIZE_BYTES, 1, 0)
    print("Round trip, no tunnel:", round_trips(worker.connect()))
    await worker.stop()
    async with started(folder / NAMES[0]) as pool:
        await until(lambda: alive(pool))
        start = time.perf_counter()
        held = await lease(pool, pool.peer(lender), SIZE_BYTES)
        print(f"A lease is granted in {time.perf_counter() - start:.2f} s")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            print("Round trip, tunnel:   ", await asyncio.wrap_future(child.submit(round_trips_to, held.endpoint)))
        choices = (), (Remote(held.endpoint, range(12, 24)),)
        engines = [await Engine.start(EngineOptions(granite(), 1024, remotes=remotes)) for remotes in choices]
        runs = [[await token_seconds(engine) for engine in engines] for _ in range(RUNS + 1)]
        whole, split = (statistics.median(each) * 1e3 for each in zip(*runs[1:], strict=True))
        print(f"A token: {whole:.2f} ms unsplit, {split:.2f} ms split")
        await asyncio.gather(*(engine.stop() for engine in engines))
        await held.close()


def main() -> None:
    async def pair(folder: Path) -> tuple[str, int]:
        async with paired(folder) as (_, lender):
            return lender.id, lender.port

    with tempfile.TemporaryDirectory() as name:
        node, port = asyncio.run(pair(folder := Path(name)))
        lender = multiprocessing.get_context("spawn").Process(target=lend, args=[folder / NAMES[1], port])
        lender.start()
        try:
            asyncio.run(measure(folder, node))
        finally:
            lender.kill()


if __name__ == "__main__":
    main()

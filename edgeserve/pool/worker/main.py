"""The worker process. Its stdin is a Unix socket, over which the daemon hands it each connection."""

import socket
import sys
import threading
from queue import SimpleQueue

from edgeserve import collector
from edgeserve.engine.child import leave, volunteer_for_killing
from edgeserve.engine.kernels import open_launcher
from edgeserve.engine.records import WORKER_BYTES
from edgeserve.engine.threads import default_threads
from edgeserve.pool.worker.shelf import Shelf
from experts.ggml.rewrite import Rewriter
from experts.ggml.rpc.server import Server
from experts.ggml.trials import Trials


class Daemon:
    def __init__(self, shelf: Shelf | None) -> None:
        self._control, self._shelf = socket.socket(fileno=sys.stdin.fileno()), shelf
        self._clients: SimpleQueue[socket.socket] = SimpleQueue()
        self._told_ready = False
        threading.Thread(target=self._listen, daemon=True).start()

    def next_client(self) -> socket.socket:
        if self._shelf:
            self._shelf.put_back()
        if not self._told_ready:
            self._told_ready = bool(self._control.send(b"r"))
        return self._clients.get()

    def _listen(self) -> None:
        try:
            while descriptors := socket.recv_fds(self._control, 1, 1)[1]:
                self._clients.put(socket.socket(fileno=descriptors[0]))
        finally:
            if self._shelf:
                self._shelf.close()
            leave(0)


def main(budget_bytes: int, threads: int, kept_bytes: int) -> None:
    volunteer_for_killing()
    try:
        shelf, threads = Shelf.opened(kept_bytes), threads or default_threads()
        daemon, launcher = Daemon(shelf), open_launcher(threads)
        rewriter = Rewriter(launcher, Trials(launcher.library).approves) if launcher else None
        collector.settle()
        Server(budget_bytes - WORKER_BYTES, shelf, daemon.next_client).run(rewriter, threads)
    except Exception:
        sys.excepthook(*sys.exc_info())
    leave(1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

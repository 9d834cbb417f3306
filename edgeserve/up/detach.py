"""`up --detach`: the daemon in the background, watched until it is ready."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

from edgeserve.daemon.hosting.processes import end_process
from edgeserve.engine.child import COMMAND
from edgeserve.errors import UserError
from edgeserve.home import home
from edgeserve.logs import rotate
from edgeserve.settings import Settings

MOST_READY_BYTES = 65536


def run_detached(settings: Settings) -> None:
    """The daemon's stdout, on which it writes once when ready, is a pipe; its stderr is relayed from its log."""
    log_path = home() / "daemon.log"
    # Why the last daemon ended is still to be found after a restart.
    rotate(log_path)
    with log_path.open("ab") as log, log_path.open("rb") as relay, ThreadPoolExecutor(1) as reader:
        child = subprocess.Popen(
            [*COMMAND, "edgeserve", "up"],
            env=os.environ | settings.model_copy(update={"detach": False}).as_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )
        assert child.stdout
        try:
            ready = reader.submit(os.read, child.stdout.fileno(), MOST_READY_BYTES)
            waiting = True
            while waiting:
                waiting = bool(wait([ready], timeout=0.1).not_done)
                sys.stderr.buffer.write(relay.read())
                sys.stderr.buffer.flush()
        except BaseException:
            end_process(child.pid)
            raise
    if text := ready.result():
        sys.stdout.buffer.write(text)
    elif (status := child.wait()) == 1:
        # It has said why.
        raise SystemExit(1)
    else:
        raise UserError(f"edgeserve was stopped before it was ready (exit status {status}): run `edgeserve up` again.")

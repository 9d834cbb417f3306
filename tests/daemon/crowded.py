"""`edgeserve` on a machine with less memory: only as much as the file named by ROOM_FILE says, less what it holds."""

import os
from pathlib import Path

import psutil

from edgeserve.cli.main import main
from edgeserve.daemon.hosting.processes import resident_bytes


def crowded(real=psutil.virtual_memory):
    held = sum(resident_bytes(process.pid) for process in (psutil.Process(), *psutil.Process().children()))
    return real()._replace(available=max(0, int(Path(os.environ["ROOM_FILE"]).read_text()) - held))


if __name__ == "__main__":
    psutil.virtual_memory = crowded
    main()

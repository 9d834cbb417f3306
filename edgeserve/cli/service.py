"""`service`."""

import os
import sys
import time
from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated

import typer

from edgeserve.cli.terminal import printable
from edgeserve.errors import UserError

# A service gets none of the shell's variables. These lead to models and GPUs.
KEPT = ("HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
SECONDS_TO_START = 20


class Action(StrEnum):
    INSTALL = "install"
    REMOVE = "remove"


def service(action: Annotated[Action, typer.Argument(metavar="install|remove", case_sensitive=False)]) -> None:
    """Run the server now and at each login, or no longer.

    It serves the last model, with the options in config.toml and the present EDGESERVE_* variables.
    """
    from edgeserve.install.service import user_service

    try:
        if action == Action.INSTALL:
            print(printable(_install()))
        else:
            print("Removed the service." if user_service().remove() else "There is no service to remove.")
    except OSError as error:
        raise UserError(f"Cannot use {error.filename} ({error.strerror}): check its permissions.") from None


def _install() -> str:
    from edgeserve.daemon.access.claim import find_daemon
    from edgeserve.home import home
    from edgeserve.install.service import user_service
    from edgeserve.install.service_files import Start
    from edgeserve.settings import load_settings

    load_settings()
    service, log = user_service(), home() / "daemon.log"
    variables = kept_variables(os.environ) | {"EDGESERVE_HOME": str(home())}
    home().mkdir(parents=True, exist_ok=True)
    service.install(Start(sys.executable, variables, str(log)))
    installed = f"Installed {service.file}, with {', '.join(variables)} as they are now."
    if find_daemon():
        return f"{installed}\nA server is running already, so the service starts at your next login."
    service.start()
    deadline = time.monotonic() + SECONDS_TO_START
    while not (running := find_daemon()):
        if time.monotonic() > deadline:
            raise UserError(f"The service is installed, but its server did not start: see {service.journal or log}.")
        time.sleep(0.1)
    return f"{installed}\nThe server is starting at {running.public_url}/v1. Its messages: {service.journal or log}"


def kept_variables(environment: Mapping[str, str]) -> dict[str, str]:
    kept = {
        name: value for name, value in environment.items() if value and (name in KEPT or name.startswith("EDGESERVE_"))
    }
    if "EDGESERVE_API_KEY" in kept:
        raise UserError("A service's definition is no place for EDGESERVE_API_KEY: move it to api_key in config.toml.")
    return kept

"""One daemon to a home and to a port, and how commands find it."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from edgeserve.daemon.access.doors import Door, open_doors
from edgeserve.daemon.access.token import GIVEN_KEY, MADE_KEY, TOKEN, issue_token, made_key, read_secret
from edgeserve.errors import UserError
from edgeserve.home import home, unwritable, write_secret
from edgeserve.net.address import is_loopback

# Commands that only look for the daemon should not wait for pydantic.
if TYPE_CHECKING:
    from edgeserve.settings import Settings

# The system drops the lock when its holder dies, so a record is believed only while the lock is held.
LOCK, RECORD = "daemon.lock", "daemon.json"
# Commands take turns by this one, so whoever finds the other held knows at once that a daemon holds it.
TURN = "daemon.turn"
# Longer than a command holds the lock to see whether it is free.
SECONDS_FOR_LOCK = 0.2


@dataclass(frozen=True)
class Running:
    """All that a command, or a client that it starts, needs to reach the daemon."""

    pid: int
    # Always plain HTTP on loopback, whatever --host and --tls say, so nothing on this machine needs a certificate.
    url: str
    # What --host and --tls make of it. Only for showing to the user.
    public_url: str
    # In the home. None where no key is needed.
    key_file: str | None

    def api_key(self) -> str | None:
        """Every request needs it, as `Authorization: Bearer KEY` or `x-api-key`. None if any or none will do."""
        return read_secret(home() / self.key_file) if self.key_file else None


def find_daemon() -> Running | None:
    try:
        (home() / RECORD).stat()
        with FileLock(home() / TURN, timeout=SECONDS_FOR_LOCK), FileLock(home() / LOCK, timeout=0):
            return None
    except Timeout:
        return _read_record()
    except OSError:
        return None


def _read_record() -> Running | None:
    try:
        return Running(**json.loads((home() / RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def key_file(settings: "Settings") -> str | None:
    return GIVEN_KEY if settings.api_key else None if is_loopback(settings.host) else MADE_KEY


@contextmanager
def claim(settings: "Settings") -> Iterator[tuple[list[Door], Running]]:
    """Holds this home and the port."""
    with ExitStack() as held:
        try:
            home().mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(home() / LOCK, timeout=SECONDS_FOR_LOCK))
            for name in (RECORD, TOKEN, GIVEN_KEY):
                (home() / name).unlink(missing_ok=True)
                held.callback((home() / name).unlink, missing_ok=True)
            issue_token()
            if settings.api_key:
                write_secret(home() / GIVEN_KEY, settings.api_key.get_secret_value().encode())
            elif key_file(settings):
                made_key()
            doors, url = open_doors(settings, held)
            running = Running(os.getpid(), url, doors[0].url(settings.host), key_file(settings))
            (home() / RECORD).write_text(json.dumps(asdict(running)), encoding="utf-8")
        except Timeout:
            place = f" at {other.public_url}" if (other := _read_record()) else ""
            raise UserError(f"edgeserve is already running{place}: stop it first with `edgeserve down`.") from None
        except OSError as error:
            raise unwritable(error) from None
        yield doors, running

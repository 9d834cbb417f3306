"""How a user refers to a node."""

import ipaddress
import re
from contextlib import suppress
from typing import NamedTuple

DEFAULT_PORT = 11501
MAX_NAME_CHARACTERS = 40


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def read_address(text: str) -> Address:
    """As a user writes it: a name or an IP address, with or without a port."""
    text = text.strip()
    with suppress(ValueError):
        return Address(str(ipaddress.ip_address(text)), DEFAULT_PORT)
    if match := re.fullmatch(r"(?:\[([^]]{2,80})\]|([\w.-]{1,253}))(?::([0-9]{1,5}))?", text, re.ASCII):
        with suppress(ValueError):
            host = match[2].lower() if match[2] else str(ipaddress.IPv6Address(match[1]))
            if 0 < (port := int(match[3] or DEFAULT_PORT)) < 2**16:
                return Address(host, port)
    raise ValueError(f"give a machine's name or address, such as 192.168.1.20 or desk.local:{DEFAULT_PORT}")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False

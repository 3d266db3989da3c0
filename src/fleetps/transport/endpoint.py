"""A server's address, as users write it."""

import re
import socket
from collections.abc import Iterable
from typing import NamedTuple

from fleetps.errors import ConfigurationError
from fleetps.protocol.limits import MAX_SERVERS


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str, source: str, *, any_port: bool = False) -> "Endpoint":
        """Reads `host:port`. `source` is the setting to blame. `any_port` admits port 0."""
        match = re.fullmatch(r"(?:tcp://)?([A-Za-z0-9][\w.-]*):(\d{1,9})", text.strip(), re.ASCII)
        if not match:
            raise ConfigurationError(
                f"{source} has {text!r}, which is not an endpoint. Write HOST:PORT with a host "
                "name or an IPv4 address, such as 127.0.0.1:6174."
            )
        port = int(match[2])
        if port > 65535 or (port == 0 and not any_port):  # ZeroMQ would wrap it around.
            raise ConfigurationError(
                f"{source} has {text!r}, whose port is out of range. Use one from 1 to 65535."
            )
        return cls(match[1], port)

    def resolve(self) -> str:
        """The host's IPv4 address."""
        try:
            return socket.gethostbyname(self.host)
        except (OSError, UnicodeError) as error:
            raise ConfigurationError(
                f"the host of {self} has no IPv4 address ({error}). Check its spelling."
            ) from None


def parse_endpoints(listed: str | Iterable[str], source: str) -> tuple[Endpoint, ...]:
    """Reads a list of endpoints, or one string of them with commas between."""
    texts = listed.split(",") if isinstance(listed, str) else listed
    parsed = tuple(Endpoint.parse(str(entry), source) for entry in texts)
    if not 1 <= len(parsed) <= MAX_SERVERS:
        raise ConfigurationError(f"{source} lists {len(parsed)} servers. List 1 to {MAX_SERVERS}.")
    if twice := next((entry for entry in parsed if parsed.count(entry) > 1), None):
        raise ConfigurationError(f"{source} lists {twice} twice. List each server once.")
    return parsed

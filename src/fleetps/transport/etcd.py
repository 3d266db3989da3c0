"""A cluster's register in etcd. TLS and credentials come from the variables that etcdctl reads."""

import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from fleetps.errors import ConfigurationError
from fleetps.transport.endpoint import Endpoint, parse_endpoints
from fleetps.transport.register import Register, RegisterError
from fleetps.transport.secret import Secret
from fleetps.util import env

_Result = TypeVar("_Result")

_TIMEOUT_S = 1.0  # After this, the next member is asked.
_REFUSALS = "authentication failed", "permission denied", "user name is empty"


class ClusterUrl(NamedTuple):
    members: tuple[Endpoint, ...]
    name: str
    uses_tls: bool

    def __str__(self) -> str:
        return f"etcd{'s' * self.uses_tls}://{','.join(map(str, self.members))}/{self.name}"

    @classmethod
    def parse(cls, text: str, source: str) -> "ClusterUrl":
        if "@" in text:  # The message must not show a password.
            raise ConfigurationError(
                f"{source} has credentials. Give them in ETCDCTL_USER instead."
            )
        match = re.fullmatch(r"(?i:etcd(s?))://([^/]+)/([\w.-]{1,128})/?", text.strip(), re.ASCII)
        if not match:
            raise ConfigurationError(
                f"{source} is {text!r}. Write etcd://HOST:PORT/NAME, with commas between several "
                "members, and with a NAME of letters, digits, dots, dashes and underscores."
            )
        return cls(parse_endpoints(match[2], source), match[3], bool(match[1]))


class EtcdRegister(Register):
    def __init__(self, url: ClusterUrl, secret: Secret) -> None:
        super().__init__(str(url), url.name, secret)
        try:
            import etcd3gw
        except ImportError:
            raise ConfigurationError(
                f"{url} needs etcd's client library. Run `pip install etcd3gw`, or install fleetps "
                "with its `etcd` extra."
            ) from None
        authority, certificate, key = map(_file, ("ETCDCTL_CACERT", "ETCDCTL_CERT", "ETCDCTL_KEY"))
        protocol = "https" if url.uses_tls or authority or certificate else "http"
        files = {"ca_cert": authority, "cert_cert": certificate, "cert_key": key}
        self._clients: list[Any] = [
            etcd3gw.client(*member, protocol=protocol, timeout=_TIMEOUT_S, api_path="/v3/", **files)  # type: ignore[arg-type]
            for member in url.members
        ]
        for client in self._clients:
            client.session.trust_env = False  # A proxy for the web must not get the map.
        self._key = f"/fleetps/{url.name}"
        user, _, password = env.text("ETCDCTL_USER").partition(":")
        password = os.environ.get("ETCDCTL_PASSWORD", password)
        self._credentials = {"name": user, "password": password} if user else None

    def _get(self) -> bytes:
        return b"".join(self._call(lambda client: client.get(self._key)))

    def _swap(self, old: bytes, new: bytes) -> None:
        """Another member may be asked to repeat it, which changes nothing if it was made."""
        key = self._key
        self._call(lambda client: client.replace(key, old, new) if old else client.create(key, new))

    def _call(self, action: Callable[[Any], _Result]) -> _Result:
        from etcd3gw.exceptions import Etcd3Exception

        cause = ""
        for _ in range(len(self._clients) + bool(self._credentials)):  # A token may have expired.
            client = self._clients[0]
            try:
                if self._credentials and "Authorization" not in client.session.headers:
                    answer = client.post(
                        client.get_url("/auth/authenticate"), json=self._credentials
                    )
                    client.session.headers["Authorization"] = answer["token"]
                return action(client)
            except (Etcd3Exception, OSError, ValueError) as error:
                cause = str(getattr(error, "detail_text", None) or error)
            if refusal := next((each for each in _REFUSALS if each in cause), None):
                raise ConfigurationError(
                    f"{self.where} says: {refusal}. Set ETCDCTL_USER to NAME:PASSWORD of a user "
                    f"who may read and write the key {self._key}."
                )
            client.session.headers.pop("Authorization", None)
            self._clients.append(self._clients.pop(0))
        if "SSL" in cause:
            cause = f"{cause[-200:]}. Check ETCDCTL_CACERT, ETCDCTL_CERT and ETCDCTL_KEY"
        raise RegisterError(f"{self.where} does not answer: {cause[-300:].strip()}")


def _file(variable: str) -> str | None:
    if (path := env.text(variable)) and not os.path.isfile(path):
        raise ConfigurationError(
            f"{variable} is {path!r}, which is no file. Give a PEM file's path."
        )
    return path or None

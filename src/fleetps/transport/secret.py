"""The job's secret, and the ZeroMQ credentials that both sides derive from it."""

import functools
import hashlib
import hmac
import os
from dataclasses import dataclass, field

import zmq
from zmq.utils import z85

from fleetps.errors import ConfigurationError
from fleetps.util import env


@dataclass(frozen=True)
class Secret:
    text: str = field(default="", repr=False)  # Empty if there is none.
    encrypts: bool = False

    @classmethod
    def from_environment(cls, otherwise: str = "") -> "Secret":
        # Stripped, since a secret that comes from a file often ends in a newline.
        text = env.text("FLEETPS_SECRET") or otherwise
        if env.is_on("FLEETPS_ENCRYPT") and not text:
            raise ConfigurationError(
                "FLEETPS_ENCRYPT is set, but the keys come from FLEETPS_SECRET, which is not. Set "
                "the same secret for every worker and server."
            )
        return cls(text, env.is_on("FLEETPS_ENCRYPT"))

    @property
    def mechanism(self) -> str:
        return "CURVE" if self.encrypts else "PLAIN" if self.text else "NULL"

    def credential(self) -> bytes:
        """What ZAP shows the server, last in its request, when a worker knows the secret."""
        if self.encrypts:
            return bytes(z85.decode(zmq.curve_public(self._key("worker"))))
        return self._key("password")

    def server_options(self) -> dict[int, int | bytes]:
        if self.encrypts:
            return {zmq.CURVE_SERVER: 1, zmq.CURVE_SECRETKEY: self._key("server")}
        return {zmq.PLAIN_SERVER: 1} if self.text else {}

    def worker_options(self) -> dict[int, int | bytes]:
        if self.encrypts:
            return {
                zmq.CURVE_SERVERKEY: zmq.curve_public(self._key("server")),
                zmq.CURVE_PUBLICKEY: zmq.curve_public(self._key("worker")),
                zmq.CURVE_SECRETKEY: self._key("worker"),
            }
        if self.text:
            return {zmq.PLAIN_USERNAME: b"fleetps", zmq.PLAIN_PASSWORD: self._key("password")}
        return {}

    def sign(self, data: bytes) -> bytes:
        return hmac.new(self._signing_key, data, "sha256").hexdigest().encode()

    @functools.cached_property
    def _signing_key(self) -> bytes:
        return self._key("map")

    def _key(self, use: str) -> bytes:
        """Each use has its own key, so a password that is seen on the wire gives none away."""
        digest = hashlib.pbkdf2_hmac("sha256", os.fsencode(self.text), use.encode(), 10_000)
        return bytes(z85.encode(digest))

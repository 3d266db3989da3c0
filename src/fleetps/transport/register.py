"""One value in an outside store, which holds a cluster's map and changes by compare-and-swap.

The value is a line with the format and a signature, and then the map as JSON. The signature comes
from the job's secret, so whoever can only write to the store cannot send a shard to themselves.
"""

import hmac

import msgspec

from fleetps.errors import ConfigurationError, FleetError
from fleetps.protocol.cluster_map import ClusterMap
from fleetps.transport.secret import Secret

_FORMAT = b"fleetps map 1"


class RegisterError(FleetError):
    """The register does not answer now, and may later."""


class Register:
    """A subclass gives `_get` and `_swap`. One thread at a time may call."""

    def __init__(self, where: str, name: str, secret: Secret) -> None:
        self.where, self.secret, self._name = where, secret, name

    def read(self) -> ClusterMap | None:
        return self.decode(value) if (value := self._get()) else None

    def create(self, first: ClusterMap) -> ClusterMap:
        """Returns the map that stands, which is `first` unless there was one."""
        if (held := self.read()) is None:
            self._swap(b"", self.encode(first))
        return held or self._read_again()

    def replace(self, known: ClusterMap, proposed: ClusterMap | None) -> ClusterMap:
        """Puts `proposed` in place of `known` if that still stands. Returns what stands then.

        A register that has lost the map, or gone back to an older one, is given it again.
        """
        held = self.decode(value) if (value := self._get()) else None
        if held and held.id != known.id:
            raise RegisterError(
                f"{self.where} has another cluster now. Give each a name of its own"
            )
        if held and (held.version > known.version or (held == known and not proposed)):
            return held
        self._swap(value, self.encode(proposed or known))
        return self._read_again()

    def encode(self, known: ClusterMap) -> bytes:
        text = msgspec.json.encode(known)
        return b"%s %s\n%s" % (_FORMAT, self._sign(text), text)

    def decode(self, value: bytes) -> ClusterMap:
        line, _, text = value.partition(b"\n")
        form, _, signature = line.rpartition(b" ")
        if form != _FORMAT:
            raise ConfigurationError(
                f"{self.where} holds {value[:30]!r}, which is no map that this release of fleetps "
                "reads. Use another cluster name, or the release that wrote it."
            )
        if not hmac.compare_digest(signature, self._sign(text)):
            raise ConfigurationError(
                f"the map at {self.where} was not signed with this FLEETPS_SECRET. Give every "
                "server and worker the same secret. If they have it, a stranger wrote there."
            )
        return msgspec.json.decode(text, type=ClusterMap)

    def _sign(self, text: bytes) -> bytes:
        return self.secret.sign(self._name.encode() + b"\n" + text)

    def _read_again(self) -> ClusterMap:
        if (held := self.read()) is None:
            raise RegisterError(f"the map at {self.where} was deleted")
        return held

    def _get(self) -> bytes:
        """Returns the value, or no bytes if there is none."""
        raise NotImplementedError

    def _swap(self, old: bytes, new: bytes) -> None:
        """Sets the value if it is `old`. After a `RegisterError` it may or may not have."""
        raise NotImplementedError

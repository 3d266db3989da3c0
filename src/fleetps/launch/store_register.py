"""The register of a job that starts its own servers: one key in its launcher's store."""

import socket
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from fleetps.protocol.cluster_map import ClusterMap
from fleetps.transport.endpoint import Endpoint
from fleetps.transport.register import Register, RegisterError
from fleetps.transport.secret import Secret

_TIMEOUT = timedelta(seconds=2)


class StoreRegister(Register):
    def __init__(
        self, address: str, job: str, secret: Secret, on_move: Callable[[str], object] = str
    ) -> None:
        super().__init__(f"the launcher's store at {address}", job, secret)
        self._address, self._key, self._on_move = address, f"fleetps/{job}/map", on_move
        self._store: dist.Store | None = None

    def replace(self, known: ClusterMap, proposed: ClusterMap | None) -> ClusterMap:
        if known.store not in (None, self._address):  # torchrun has moved on to another store.
            self._address, self._store = known.store or "", None
            self.where = f"the launcher's store at {self._address}"
            self._on_move(self._address)
        return super().replace(known, proposed)

    def _get(self) -> bytes:
        return self._compare_set(b"", b"")

    def _swap(self, old: bytes, new: bytes) -> None:
        self._compare_set(old, new)

    def _compare_set(self, old: bytes, new: bytes) -> bytes:
        """To the store, an empty `old` also matches a key that is missing."""
        try:
            if self._store is None:
                address = Endpoint.parse(self._address, "the store")
                # torch would try until its time limit, and print a stack trace for each failure.
                socket.create_connection(address, _TIMEOUT.seconds).close()
                self._store = dist.TCPStore(*address, None, False, _TIMEOUT, wait_for_workers=False)
            return self._store.compare_set(self._key, old.decode(), new.decode())
        except (OSError, dist.DistError) as error:
            self._store, cause = None, str(error).splitlines()[0]
            raise RegisterError(f"{self.where} does not answer: {cause}") from None

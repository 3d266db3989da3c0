"""A server's tables, and the requests that read and change them."""

import hashlib
from collections.abc import Iterable

import numpy as np

from fleetps import _native
from fleetps.errors import FleetError, ModelMismatchError
from fleetps.server.dense_table import DenseTable
from fleetps.wire.codec import Message


class Tables:
    """Each method that takes a request is the op of that name in `wire.protocol`."""

    def __init__(self) -> None:
        self.place = (0, 1)  # This server's index and the number of servers, as workers say.
        self._dense: dict[str, DenseTable] = {}
        self._sparse: dict[str, _native.SparseTable] = {}
        self._specs: dict[str, Message] = {}

    def __len__(self) -> int:
        return len(self._dense) + len(self._sparse)

    def create(self, request: Message) -> Message:
        """Makes the tables of a declaration. Those that exist keep their values."""
        dense, sparse = request["dense"], request["sparse"]
        for key, table in sparse.items():
            self._match(key, table["spec"])
        for key, sizes in dense.items():
            if key not in self._dense:
                self._dense[key] = DenseTable(sizes, *self.place)
        for key, table in sparse.items():
            self.open({"key": key, "spec": table["spec"]})
            self._sparse[key].reserve(table["slots"])
        return {}

    def open(self, request: Message) -> Message:
        key, spec = request["key"], request["spec"]
        self._match(key, spec)
        if key not in self._sparse:
            digest = hashlib.blake2b(f"{spec['seed']}:{spec['name']}".encode(), digest_size=8)
            self._sparse[key] = _native.SparseTable(
                spec["dim"],
                normal=spec["initializer"] == "normal",
                scale=spec["init_scale"],
                seed=int.from_bytes(digest.digest(), "little"),
            )
        self._specs[key] = self._specs.get(key, {}) | spec
        return {}

    def _match(self, key: str, spec: Message) -> None:
        held = self._specs.get(key, {})
        if differing := [field for field in spec if held.get(field, spec[field]) != spec[field]]:
            mine, theirs = (", ".join(f"{f}={s[f]!r}" for f in differing) for s in (spec, held))
            raise ModelMismatchError(
                f"{key} has {mine} on this worker, but {theirs} on the servers. Build it the same "
                "way on every worker, or give it another name."
            )

    def exchange(self, request: Message) -> Message:
        """Applies the pushes, then answers the pulls, so a worker reads what it pushed."""
        settings = [
            _native.Settings(_native.Rule.__members__[rule], **values)
            for rule, values in request.get("settings", ())
        ]
        overflows: list[tuple[str, int]] = []
        for key, group, flags, gradients in request.get("dense_pushes", ()):
            overflowed = self._dense[key].push(settings[group], flags, gradients)
            overflows += [(key, parameter) for parameter in overflowed]
        for key, group, ids, gradients in request.get("row_pushes", ()):
            if (row := self._sparse[key].push(settings[group], ids, gradients)) is not None:
                overflows.append((key, row))
        return {
            "dense": self.pull_dense(request.get("dense_pulls", ())),
            "rows": [
                self._sparse[key].read(ids, column, unknown_as_zeros)
                for key, ids, column, unknown_as_zeros in request.get("row_pulls", ())
            ],
            "overflows": overflows,
        }

    def check_dense(self, keys: list[str]) -> None:
        if unknown := set(keys) - self._dense.keys():
            raise KeyError(*unknown)

    def pull_dense(self, keys: Iterable[str]) -> Message:
        return {key: self._dense[key].pull() for key in keys}

    def read_dense(self, request: Message) -> Message:
        return {"values": self._dense[request["key"]].read(request["column"])}

    def write_dense(self, request: Message) -> Message:
        self._dense[request["key"]].write(
            request["column"], request["flags"], request["values"], initial=request["initial"]
        )
        return {}

    def write_rows(self, request: Message) -> Message:
        if not np.isfinite(request["values"]).all():
            raise FleetError(f"rows for {request['key']} are not finite. Assign finite values.")
        self._sparse[request["key"]].write(request["ids"], request["column"], request["values"])
        return {}

    def scan(self, request: Message) -> Message:
        table = self._sparse[request["key"]]
        ids = table.scan(request["first"], request["last"])
        return {"ids": ids, "rows": table.read(ids, 0, True), "more": request["last"] < table.end}

    def describe(self, request: Message) -> Message:
        if request["key"] in self._dense:
            return {"rows": 0, "steps": self._dense[request["key"]].steps.tolist()}
        table = self._sparse[request["key"]]
        return {"rows": len(table), "steps": [table.step]}

    def set_steps(self, request: Message) -> Message:
        if request["key"] in self._dense:
            self._dense[request["key"]].steps[:] = request["steps"]
        else:
            (self._sparse[request["key"]].step,) = request["steps"]
        return {}

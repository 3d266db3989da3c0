"""The requests of wire version 1, and the limits that both sides keep.

Every request goes to every server, and carries `op`, `worker`, `incarnation` (which process of
that worker this is) and `seq` (1 for `join`, then one more each time). A server takes a worker's
requests in that order, once each. A reply carries the same `seq`, and either its fields or `error`
and `message`. A message with no `seq` shows that the server lives; `waiting` then says for whom.

    op           fields                                           reply
    join         worker_num, server_index, server_num, attempt
    open         key, spec
    declare      key, entries, policy, dense, sparse              initialize (from server 0)
    create       optimizer, policy, dense, sparse                 progress
    ready        key
    exchange     settings, dense_pushes, row_pushes, step,        dense, rows, changes, overflows;
                 dense_pulls, row_pulls, change_pulls,            to a step, progress, staleness
                 progress_of (each optional)
    follow       key
    read_dense   key, column                                      values
    write_dense  key, column, flags, values, initial
    write_rows   key, column, ids, values
    scan         key, first, last                                 ids, rows, more
    describe     key                                              rows, steps
    set_steps    key, steps
    meet         call, and optionally dense_pulls,                dense, changes, progress, values
                 change_pulls, combine, value
    leave        failed

A `key` names a table as error messages do. Column 0 is the weights; the others are optimizer
state. `flags` has a byte for each parameter of a dense table, and the values that go with it are
those of the flagged parameters, as far as they lie on that server. A push whose group is None
holds changes to add. A reply that waited for other workers names the dead ones in `lost`.

A `step` has `optimizer`; `weight`, what it adds to the global step; `seen`, the global step at
which this server last gave that worker its weights; `clock`, the worker's count of its steps;
`needs_floor`, the clock that all must reach before the reply; and `lookahead`. `progress` gives,
by optimizer, the global step and that floor. `training` counts the workers that share a geo step.
`change_pulls` pairs each key with the `seq` of the last reply whose changes the worker installed.
"""

import logging

from fleetps import errors
from fleetps.wire.codec import Message

log = logging.getLogger(__name__)

# How long a worker waits for another that is alive, such as one that evaluates.
PEER_TIMEOUT_S = 30 * 60.0
MAX_WORKERS = 65_536
MAX_SERVERS = 512

_KINDS = {
    kind.__name__: kind
    for kind in (
        errors.ConfigurationError,
        errors.ModelMismatchError,
        errors.ServerUnavailableError,
    )
}


def error_reply(error: Exception) -> Message:
    if isinstance(error, MemoryError):
        advice = "Start the job again with more servers or more memory."
        error = errors.FleetError(f"the server ran out of memory. {advice}")
    elif not isinstance(error, errors.FleetError):
        log.warning("refused a request: %.300r", error)
        error = errors.FleetError(f"the server refused a request: {error!r:.300}.")
    return {"error": type(error).__name__, "message": str(error)}


def error_from(reply: Message, server: str) -> errors.FleetError:
    kind = _KINDS.get(reply["error"], errors.FleetError)
    return kind(f"{reply['message']} (Reported by {server}.)")

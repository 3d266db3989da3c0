"""A request in a shard's hands, and the base of the conditions that it may have to wait for."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from fleetps.protocol.messages import Envelope, Process, Pulled, Reply, Skipped
from fleetps.storage.dense import Allocate
from fleetps.storage.shard import Caller, Shard

_Request = TypeVar("_Request")
Replies = Mapping[int, Reply]  # By worker.


@dataclass(slots=True, kw_only=True)
class Call(Caller, Generic[_Request]):
    process: Process
    request: _Request
    is_rounded: bool = False
    skipped: Skipped = field(default_factory=dict)

    @staticmethod
    def of(sent: Envelope, allocate: Allocate) -> "Call[Any]":
        return Call(
            sent.worker,
            sent.seq,
            allocate,
            process=sent.process,
            request=sent.request,
            is_rounded=sent.is_rounded,
            skipped=sent.skipped,
        )


Waiting = dict[int, Call[Any]]  # By worker.


class WaitCondition:
    """Decides when one kind of wait ends. Its methods take the calls that wait for it."""

    # This is False if the wait is sure to end by itself, so that others may wait for its worker.
    blocks = True
    # When all workers are blocked, the wait with the smallest priority is completed first. A wait
    # whose priority is None is never completed in that way.
    deadlock_priority: int | None = None
    needs_all = True  # Whether every running worker takes part, unless it is blocked elsewhere.
    has_applied = False  # Whether a call's push is in the tables while the call waits.

    def release(self, waiting: Waiting) -> Replies:
        """The replies that can go now."""
        return {}

    def complete(self, waiting: Waiting, workers: Collection[int]) -> Replies:
        """Ends the wait now, since all are blocked or another shard has ended it for `workers`."""
        raise NotImplementedError

    def excuse(self, waiting: Waiting, barrier: int) -> Replies:
        """The replies, now that another shard has found these calls late for that barrier."""
        return {}

    def explain(self, waiting: Waiting, free: Collection[int]) -> tuple[str, Collection[int]]:
        """Says what waits, and for which workers. `free` are the workers that nothing blocks."""
        raise NotImplementedError


def read_for_all(shard: Shard, waiting: Waiting, make_reply: Callable[[int], Pulled]) -> Replies:
    """Answers the calls' pulls with one copy of the dense values, in memory that can be kept."""
    keys = {key for call in waiting.values() for key in call.request.pull.dense}
    dense, replies = {key: shard.dense[key].pull() for key in keys}, {}
    for worker, call in waiting.items():
        reply = make_reply(worker)
        reply.dense = {key: dense[key] for key in call.request.pull.dense}
        replies[worker] = shard.read(call.request.pull, Caller(worker, call.seq), reply)
    return replies

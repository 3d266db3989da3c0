"""Takes one process's requests to one shard in order, and once each."""

from collections import deque
from typing import Any

from fleetps.coordinator.conditions import Call
from fleetps.errors import FleetError
from fleetps.protocol.limits import MAX_OPEN_REQUESTS
from fleetps.protocol.messages import Process, Response, Skipped


class Session:
    def __init__(self, process: Process, in_checkpoint: int = 0) -> None:
        self.process = process
        # A restored shard has the requests up to this seq in its tables, and must not apply them.
        self.in_checkpoint = in_checkpoint
        self.received = 0  # Every request up to this seq has come, or was for other shards.
        self.acked = 0  # The worker has every reply up to this seq.
        self.written = in_checkpoint  # The seq of the last request that ran and was no read.
        self.skipped: tuple[int, Skipped] = 0, {}  # Those of such a request, after its seq.
        self.last_change = 0  # The seq of the last request that changed a value.
        self.queue: deque[Call[Any]] = deque()  # These have come, and have not run yet.
        # The responses that the worker may not have, each with whether its pull was left out.
        self.responses: dict[int, tuple[Response, bool]] = {}
        # The worker's latest probe gave the seqs that it awaits from this shard, and the last seq
        # that it has sent to any shard.
        self._unanswered: list[int] = []
        self._last = 0

    @property
    def reached(self) -> int:
        """No request up to this seq is still to run on this shard."""
        return max(self.queue[0].seq - 1 if self.queue else self.received, self.in_checkpoint)

    @property
    def is_caught_up(self) -> bool:
        """Whether a probe names no later request, and none to come is in the restored tables."""
        has_run = self.queue[0].seq - 1 if self.queue else self.received
        return self.received >= self._last and has_run >= self.in_checkpoint

    def admit(self, call: Call[Any], previous: int) -> bool:
        """Queues a new request, unless the one before it is missing. The worker then sends both."""
        if previous > self.received:
            return False
        if len(self.queue) >= MAX_OPEN_REQUESTS:
            raise FleetError(f"worker {call.worker} has over {MAX_OPEN_REQUESTS} requests.")
        self.received = call.seq
        self.queue.append(call)
        self._skip_finished()
        return True

    def expect(self, unanswered: list[int], last: int) -> None:
        """Takes a probe's word for which requests, up to `last`, this shard has yet to answer."""
        if last >= self._last:
            self._unanswered, self._last = unanswered, last
            self.acknowledge(min(unanswered, default=last + 1) - 1)
            self._skip_finished()

    def acknowledge(self, seq: int) -> None:
        if seq > self.acked:
            self.acked, self.received = seq, max(self.received, seq)
            self.responses = {key: kept for key, kept in self.responses.items() if key > seq}

    def record(self, seq: int, response: Response, lacks_pull: bool) -> None:
        self.responses[seq] = response, lacks_pull
        if len(self.responses) > MAX_OPEN_REQUESTS:
            del self.responses[next(iter(self.responses))]

    def _skip_finished(self) -> None:
        """Stops waiting for requests that went elsewhere, or were answered before a restart."""
        if self._last > self.received:
            awaited = (seq for seq in self._unanswered if seq > self.received)
            self.received = min(awaited, default=self._last + 1) - 1


Sessions = dict[int, Session]  # By worker. Each is that of the worker's latest process.

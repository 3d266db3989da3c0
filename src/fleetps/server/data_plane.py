"""Lends a server's state to the native data plane, and takes it back.

While the plane is open, it alone serves steps and lookups, and no Python runs for a message.
Nothing else may use the shards then. It is closed for each tick, and for each message that it
leaves to the dispatcher. csrc/dataplane/data_plane.h says which those are.
"""

import contextlib
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from fleetps import _native
from fleetps.coordinator.conditions import Call
from fleetps.coordinator.membership import State
from fleetps.protocol import messages as m
from fleetps.server.checkpoints.fence import Phase
from fleetps.server.consistency import Async
from fleetps.server.dispatcher import Dispatcher
from fleetps.server.node import Node
from fleetps.storage.dense import HostColumns, fresh_floats
from fleetps.transport import codec
from fleetps.transport.zmq_server import Received

_MAX_BACKOFF = 256  # In steps and lookups.
# Lending so many sessions takes as long as serving one message in Python. The plane must serve more
# messages than its opening has cost, or else it stays closed for a while.
_SESSIONS_A_MESSAGE = 8
_STATS, _SKIPPED = msgspec.msgpack.Decoder(m.Stats), msgspec.msgpack.Decoder(m.Skipped)


class Transport(Protocol):
    """`fleetps.transport.zmq_server.ServerSockets` describes these."""

    def unpack(self, peer: bytes, frames: list[codec.Frame]) -> Received | None: ...
    def lend_blocks(self, plane: _native.DataPlane) -> None: ...
    def frames_in_block(self, peer: bytes, shard: int, seq: int) -> list[codec.Frame] | None: ...
    def forget_request(self, peer: bytes, shard: int, seq: int) -> None: ...


class DataPlane:
    def __init__(self, node: Node, transport: Transport) -> None:
        self.native: _native.DataPlane | None = None  # It is set while the plane is open.
        self.requests = 0  # Those that it had taken when it was last closed.
        self._node, self._transport = node, transport
        self._lent: list[tuple[Dispatcher, _native.LentShard]] = []
        # It opens after so many more steps and lookups. That doubles whenever it served too few.
        self._exchanges_left = self._backoff = 1

    def note_exchange(self) -> None:
        """It is called for each step or lookup that the dispatcher serves."""
        self._exchanges_left -= 1

    def open(self) -> _native.DataPlane | None:
        """Returns the plane if it is open already, or can be opened now."""
        if self.native is None and self._exchanges_left <= 0:
            with contextlib.suppress(MemoryError):
                self.native = self._lend() if self._is_possible() else None
            if self.native is None:
                self._back_off()
        return self.native

    def close(self) -> Received | None:
        """Returns the message at which the plane stopped, for the dispatcher to serve."""
        plane, lent = self.native, self._lent
        assert plane is not None
        self.native, self._lent = None, []
        self.requests += plane.admitted
        for dispatcher, shard in lent:
            _take_back(dispatcher, shard, self._transport.unpack)
        if plane.admitted > len(self._node.memberships[0].members) // _SESSIONS_A_MESSAGE:
            self._backoff = 1
        elif plane.has_stopped:
            self._back_off()
        return self._transport.unpack(*plane.unanswered) if plane.unanswered else None

    def _back_off(self) -> None:
        self._exchanges_left, self._backoff = self._backoff, min(2 * self._backoff, _MAX_BACKOFF)

    def _is_possible(self) -> bool:
        """Backups must hear of each push, and rows on disk are read ahead between two messages."""
        node, spill = self._node, self._node.memory.spill
        if node.cluster or node.memory.gpu or (spill and spill.tier.misses):
            return False
        return bool(node.shards) and all(map(_can_be_lent, node.shards.values()))

    def _lend(self) -> _native.DataPlane | None:
        node = self._node
        assert node.placement is not None
        plane = _native.DataPlane(epoch := node.placement.epoch, node.memory.threads)
        self._transport.lend_blocks(plane)
        lent = [(each, _lend_shard(each, plane)) for each in node.shards.values()]
        delayed = [
            (number, each.membership.members[worker].peer, call)
            for number, each in node.shards.items()
            for worker, session in each.sessions.items()
            for call in session.queue
        ]
        for number, peer, call in delayed:
            frames = self._transport.frames_in_block(peer, number, call.seq)
            if not plane.adopt(peer, frames or _encode(call, number, epoch)):
                return None
        for number, peer, call in delayed:
            node.shards[number].sessions[call.worker].queue.clear()
            self._transport.forget_request(peer, number, call.seq)
        self._lent = lent
        return plane


def _encode(call: Call[Any], shard: int, epoch: int) -> list[codec.Frame]:
    address = *call.process, shard, epoch
    sent = m.Envelope(*address, call.seq, 0, 0, call.request, call.is_rounded, call.skipped)
    return codec.encode(sent)


def _can_be_lent(dispatcher: Dispatcher) -> bool:
    """Whether a step needs no more than its tables, its session and its policy."""
    shard, checkpoints = dispatcher.shard, dispatcher.checkpoints
    return (
        checkpoints.fence.phase is Phase.IDLE
        and not (checkpoints.is_busy or dispatcher.holds_requests)
        and not (shard.trackers or shard.deferred or shard.has_lost_tables)
    )


def _async_policies(dispatcher: Dispatcher) -> list[Async]:
    return [policy for policy in dispatcher.handlers.policies.values() if type(policy) is Async]


def _lend_shard(dispatcher: Dispatcher, plane: _native.DataPlane) -> _native.LentShard:
    shard, membership = dispatcher.shard, dispatcher.membership
    counts = msgspec.structs.astuple(shard.counts)
    lent = plane.add_shard(shard.id.number, dispatcher.bypass, *counts)
    lent.add_sparse(shard.sparse)
    for key, table in shard.dense.items():
        assert isinstance(table.storage, HostColumns)
        arrays = table.storage.values, table.layout.bounds, table.steps
        lent.add_dense(key, *arrays, table.moved, table.columns)
    for policy in _async_policies(dispatcher):
        lent.add_policy(policy.key, policy.global_step, policy.floor, policy.expected_staleness)
    for worker, session in dispatcher.sessions.items():
        member = membership.find(session.process)
        if member and member.state is State.RUNNING and session.is_caught_up:
            seqs = session.received, session.acked, session.written, session.last_change
            lent.add_session(worker, member.incarnation, member.peer, *seqs)
    return lent


def _take_back(
    dispatcher: Dispatcher,
    lent: _native.LentShard,
    unpack: Callable[[bytes, list[codec.Frame]], Received | None],
) -> None:
    if not (sessions := lent.used_sessions()):
        return
    shard = dispatcher.shard
    shard.counts = msgspec.structs.replace(shard.counts, updates=lent.updates)
    for key, table in shard.dense.items():
        table.moved, table.columns = lent.dense(key)
    for policy in _async_policies(dispatcher):
        policy.global_step, policy.expected_staleness = lent.policy(policy.key)
    for worker, used in sessions.items():
        _update_member(dispatcher, worker, used)
        session = dispatcher.sessions[worker]
        session.acknowledge(used.acked)
        session.received, session.written = used.received, used.written
        session.last_change = used.last_change
        if skipped := used.skipped:
            session.skipped = used.written, _SKIPPED.decode(skipped)
        for step in used.unacknowledged():
            response = _response_to(step, dispatcher)
            session.record(step[0], response, lacks_pull=isinstance(response.reply, m.Pushed))
        for peer, frames in used.queue():
            received = unpack(peer, frames)
            if received is None:  # Memory ran out, and the worker has been told.
                break
            assert isinstance(received.message, m.Envelope)
            allocate = received.arena.take if received.arena else fresh_floats
            dispatcher.queue_again(Call.of(received.message, allocate))
    shard.observers.catch_up()


def _update_member(dispatcher: Dispatcher, worker: int, used: _native.LentSession) -> None:
    membership = dispatcher.membership
    member = membership.members[worker]
    if (now := used.requested_at) is not None:
        membership.note_contact((worker, member.incarnation), member.peer, now)
        member.requested_at = now
    if used.is_unreachable:
        membership.unreachable.setdefault(member.peer, member.contact_at)
    if used.clock is not None:
        member.clock, member.staleness = used.clock, used.staleness
    if stats := used.stats:
        member.stats = _STATS.decode(stats)
    if (position := used.position) is not None:
        dispatcher.shard.positions[worker] = position


def _response_to(step: "_native.AppliedStep", dispatcher: Dispatcher) -> m.Response:
    """Makes what the dispatcher would have kept of its response."""
    seq, updates, optimizer, global_step, staleness, is_rounded, problems, raise_error = step
    shard, floor = dispatcher.shard, dispatcher.handlers.policies[optimizer].floor
    progress = {optimizer: m.Progress(global_step, floor)}
    pushed = m.Pushed(progress=progress, updates=updates, staleness=staleness)
    for problem in problems:
        shard.report(*problem, pushed)
    counts = msgspec.structs.replace(shard.counts, updates=updates)
    response = m.Response(shard.id.number, seq, pushed, counts, is_rounded=is_rounded)
    try:
        if raise_error:
            raise_error()
    except Exception as error:
        response.reply = m.Failure.of(error)
    return response

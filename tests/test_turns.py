"""How a worker's threads hand the sockets and the operation lock to each other."""

import contextlib
import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import wait_until

from fleetps import FleetError, fleet
from fleetps.client import client as client_module
from fleetps.client.client import Client
from fleetps.protocol import messages as m
from fleetps.protocol.limits import PEER_TIMEOUT_S
from fleetps.protocol.placement import Placement
from fleetps.training import job
from fleetps.training.worker import OperationLock
from fleetps.util import signals


class Sockets:
    """One server's sockets, on a clock that stands still. The test ends each sleep."""

    def __init__(self):
        self.endpoints, self.inbox, self.error = ["server"], [], None
        self.is_asleep, self.may_wake = threading.Event(), threading.Semaphore(0)

    def now(self):
        return 0.0

    def pack(self, *_):
        pass

    send = wake = pack

    def ready(self):
        return [0] if self.inbox else []

    def receive(self, server):
        return self.inbox.pop(0)

    def sleep(self, timeout_s):
        self.is_asleep.set()
        assert self.may_wake.acquire(timeout=60)
        if error := self.error:
            self.error = None
            raise error


@pytest.mark.parametrize("raises", [False, True])
def test_a_thread_that_stops_polling_wakes_another_to_take_over(raises, monkeypatch):
    for name in ("_SLEEP_S", "_FIRST_PROBE_S"):  # Then no thread wakes by itself in time.
        monkeypatch.setattr(client_module, name, 30)
    client = Client(sockets := Sockets(), Placement.one_shard_each(1), 0)
    first, second = (client.submit({0: m.CountTables()}) for _ in range(2))
    with ThreadPoolExecutor() as threads:
        poller = threads.submit(client.wait, first, 1000)
        assert sockets.is_asleep.wait(60)
        follower = threads.submit(client.wait, second, 1000)
        wait_until(lambda: client._followers, "the second thread waits")
        with client._lock:
            if raises:
                sockets.error = OSError()
            else:  # This is what another thread leaves behind when it receives the reply.
                first.responses[0] = m.Response(0, first.seq, m.Number(1))
            sockets.inbox.append(m.Response(0, second.seq, m.Number(2)))
        sockets.may_wake.release()
        assert (poller.exception(60) is not None) == raises
        assert follower.result(15) == [m.Number(2)]


def is_interrupted(lock, line):
    """Takes the lock and lets it go, with a Ctrl-C before that line of those that this runs."""
    lines, outer = itertools.count(), sys.gettrace()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
        return trace

    sys.settrace(trace)
    try:
        with lock:
            pass
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(outer)
    return False


def test_ctrl_c_at_any_line_leaks_neither_the_operation_lock_nor_a_signal_scope():
    fleet.init()
    lock = job.current().operation_lock

    def can_take_it():
        return lock.lock.acquire(blocking=False) and not lock.lock.release()

    with ThreadPoolExecutor() as threads:
        for line in itertools.takewhile(lambda line: is_interrupted(lock, line), range(1000)):
            assert threads.submit(can_take_it).result(), line
            assert not signals._scopes, line
    assert line > 20


class Clock:
    """Stands in for a client. Each look at it finds that most of the lock's limit has passed."""

    def __init__(self, servers_work=True):
        self.looks, self.heard_at, self._servers_work = 0, 0.0, servers_work

    def now(self):
        self.looks += 1
        now = self.looks * 0.6 * PEER_TIMEOUT_S
        self.heard_at = now if self._servers_work else self.heard_at
        return now

    def wait_for_looks(self, count):
        looks = self.looks + count
        wait_until(lambda: self.looks >= looks, "a thread keeps waiting")


def enter(lock):
    with lock:
        return lock.is_free()


def test_a_save_borrows_the_turn_of_a_wait_and_other_operations_do_not():
    lock = OperationLock(clock := Clock())
    assert lock.is_free()
    with ThreadPoolExecutor() as threads:
        with lock:
            save = threads.submit(enter, lock.for_saving())
            clock.wait_for_looks(2)
            assert not save.done()
            with lock.lent():
                assert save.result(60) is False
                step = threads.submit(enter, lock)
                clock.wait_for_looks(3)
                assert not (step.done() or lock.is_free())
        assert step.result(60) is False
    assert lock.is_free()


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_wait_that_ends_during_a_save_waits_for_it_until_ctrl_c(is_interrupted):
    lock, has_begun, events = OperationLock(clock := Clock()), threading.Event(), []

    def save():
        with lock.for_saving():
            has_begun.set()
            clock.wait_for_looks(3)
            if is_interrupted:
                signal.raise_signal(signal.SIGINT)
                wait_until(lambda: events, "the interrupt")
            events.append("saved")

    with ThreadPoolExecutor() as threads:
        with contextlib.suppress(KeyboardInterrupt), lock, lock.lent():
            saving = threads.submit(save)
            assert has_begun.wait(60)
        events.append("went on")
        saving.result()
        assert threads.submit(enter, lock).result(60) is False
    assert (events[0], lock.is_free()) == ("went on" if is_interrupted else "saved", True)


def test_a_thread_waits_for_its_turn_as_long_as_the_servers_work_on_the_other():
    lock = OperationLock(clock := Clock())
    with ThreadPoolExecutor() as threads:
        with lock.for_saving():
            step = threads.submit(enter, lock)
            clock.wait_for_looks(5)
        assert step.exception(60) is None


def test_a_thread_gives_its_turn_up_once_nothing_has_moved_for_the_limit():
    lock = OperationLock(Clock(servers_work=False))
    with ThreadPoolExecutor() as threads, lock, pytest.raises(FleetError, match="gives up waiting"):
        threads.submit(enter, lock).result(60)

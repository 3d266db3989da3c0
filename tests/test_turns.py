"""How a worker's threads hand the sockets and the operation lock to each other."""

import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import wait_until

from fleetps import fleet
from fleetps.client import client as client_module
from fleetps.client.client import Client
from fleetps.protocol import messages as m
from fleetps.protocol.placement import Placement
from fleetps.training import job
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

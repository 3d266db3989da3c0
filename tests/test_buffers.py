"""The memory of large messages is used again, but never while anything reads it."""

import weakref
from collections import deque

import numpy as np
import pytest
import torch

from fleetps import fleet
from fleetps.util import buffers

COUNT = buffers.LARGE_BYTES // 4


@pytest.fixture(autouse=True)
def no_spares(monkeypatch):
    monkeypatch.setattr(buffers, "_spares", deque(maxlen=buffers._spares.maxlen))
    monkeypatch.setattr(buffers, "_period", 0)


def spare_memory():
    """What is left of an array that nobody holds."""
    buffers.empty(COUNT, np.float32)
    return weakref.ref(buffers._spares[-1][0])


@pytest.mark.parametrize("count", [COUNT, COUNT + 1000])
def test_the_next_array_of_about_that_size_gets_the_same_memory(count):
    memory = spare_memory()
    assert np.shares_memory(buffers.empty(count, np.float32), memory())


def test_a_much_smaller_or_larger_array_does_not():
    buffers.empty(2 * COUNT, np.float32)
    memory = buffers._spares[-1][0]
    for count in (COUNT, 3 * COUNT):
        array = buffers.empty(count, np.float32)
        assert len(array) == count
        assert not np.shares_memory(array, memory)


@pytest.mark.parametrize(
    "view", [lambda a: a[5:][:9], lambda a: a.view(np.uint8), memoryview, torch.from_numpy]
)
def test_any_view_keeps_the_memory_to_itself(view):
    kept = view(buffers.joined([np.ones(COUNT // 2, np.float32)] * 2, np.float32))
    before = np.asarray(kept).copy()
    buffers.empty(COUNT, np.float32).fill(2)
    np.testing.assert_array_equal(np.asarray(kept), before)


def test_a_worker_that_stops_keeps_none():
    fleet.init()
    memory = spare_memory()
    fleet.stop_worker()
    assert memory() is None


def test_memory_that_nobody_wants_is_given_back():
    memory = spare_memory()
    buffers.sweep(buffers._KEPT_S)
    assert memory() is not None
    buffers.sweep(2 * buffers._KEPT_S)
    assert memory() is None

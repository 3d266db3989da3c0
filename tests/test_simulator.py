"""To replay one seed: `Scenario(seed, empty_folder).play()`."""

import gc
import logging
import os
from collections import Counter

import numpy as np
import psutil
import pytest
from simulator.scenario import MODES, Scenario
from simulator.world import Server

from fleetps.persistence import cut
from fleetps.protocol import messages as m
from fleetps.server.checkpoints.loading import Loader
from fleetps.server.consistency import Bounded
from fleetps.server.dispatcher import Dispatcher
from fleetps.server.waiting import ParkedRequests
from fleetps.storage.mutations import ApplyPush
from fleetps.storage.shard import Shard

SEEDS = 1000


@pytest.fixture(autouse=True)
def quick(monkeypatch, caplog):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    caplog.set_level(logging.ERROR, "fleetps")
    gc.collect()
    gc.freeze()  # Wrapping an optimizer looks through every object that is not frozen.
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [psutil.Process().cpu_num()])  # The threads only ever take turns.
    yield
    os.sched_setaffinity(0, cores)


def play(seeds, folder, scenario=Scenario):
    faults = Counter()
    for seed in seeds:
        try:
            faults += scenario(seed, folder / str(seed)).play()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    return faults


def seeds_of(mode):
    return range(MODES.index(mode), SEEDS, len(MODES))


@pytest.mark.parametrize("mode", MODES)
def test_each_push_is_applied_once_the_bound_holds_and_the_job_ends(mode, tmp_path):
    faults = play(seeds_of(mode), tmp_path)
    kinds = ["loss", "duplication", "delay", "partition", "worker death", "server death", "save"]
    kinds += ["save after a restart", "load", "ordered row", "small table"]
    kinds += ["eviction"] * (mode != "geo")
    assert faults["data plane"] >= 1000 or mode != "async"
    assert min(faults[kind] for kind in kinds) >= 15, faults
    assert (
        faults["bypass"] >= 500
        if mode in ("async", "bounded")
        else not faults["bypass"] or mode == "geo"
    )


@pytest.mark.parametrize("seed", range(12))
def test_a_seed_replays_to_the_same_tables_at_the_same_time(seed, tmp_path):
    first, second = (Scenario(seed, tmp_path / name) for name in ("first", "second"))
    assert first.play() == second.play()
    assert first.world.now == second.world.now
    assert first.dense.any()
    np.testing.assert_equal((first.dense, first.rows), (second.dense, second.rows))


@pytest.mark.parametrize("mode", MODES)
def test_it_catches_a_broken_duplicate_filter(mode, tmp_path, monkeypatch):
    repeat = Dispatcher._repeat

    def applies_again(dispatcher, member, session, call, now):
        if isinstance(call.request, m.Update) and call.seq not in dispatcher._held(session):
            dispatcher.shard.apply(ApplyPush(call.request.push))
        return repeat(dispatcher, member, session, call, now)

    monkeypatch.setattr(Dispatcher, "_repeat", applies_again)
    with pytest.raises(AssertionError, match=r"a push was applied \d"):
        play(seeds_of(mode), tmp_path)


def test_it_catches_pushes_that_are_applied_out_of_order(tmp_path, monkeypatch):
    apply = Shard.apply

    def swaps_two_steps(shard, mutation, *caller):
        for rows in mutation.push.rows if isinstance(mutation, ApplyPush) else ():
            if rows.keys == ["table 'own'"]:
                rows.values = np.select([rows.values == 3, rows.values == 5], [5, 3], rows.values)
                rows.values = rows.values.astype(np.float32)
        return apply(shard, mutation, *caller)

    monkeypatch.setattr(Server, "can_run_plane", False)
    monkeypatch.setattr(Shard, "apply", swaps_two_steps)
    with pytest.raises(AssertionError, match="out of order"):
        play(seeds_of("async"), tmp_path)


def test_it_catches_a_bound_that_is_one_step_too_loose(tmp_path, monkeypatch):
    monkeypatch.setattr(Bounded, "_may_go", lambda self, stamp: stamp.needs_floor <= self.floor + 1)
    with pytest.raises(AssertionError, match="too stale"):
        play(seeds_of("bounded"), tmp_path)


def test_it_catches_shards_that_do_not_follow_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr(ParkedRequests, "follow", lambda *_: [])
    with pytest.raises(AssertionError, match="the job hangs"):
        play(seeds_of("sync"), tmp_path)


def test_it_catches_a_cut_that_ignores_a_worker_which_has_yet_to_reconnect(tmp_path, monkeypatch):
    lagging = cut._lagging

    def only_those_that_every_shard_sees(marks):
        running = [{mark.process for mark in each if mark.is_running} for each in marks]
        known = [{mark.process for mark in each if mark.written} for each in marks]
        return [
            mark for mark in lagging(marks) if all(mark.process in each for each in running + known)
        ]

    monkeypatch.setattr(cut, "_lagging", only_those_that_every_shard_sees)
    monkeypatch.setattr("fleetps.coordinator.membership.Membership.may_resume", lambda *_: False)
    with pytest.raises(AssertionError, match="a push on one shard and not on another"):
        play(reversed(seeds_of("async")), tmp_path)  # One of the last seeds shows it.


def test_it_catches_a_load_that_leaves_the_dense_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(Loader, "_take_dense", lambda *_: None)
    with pytest.raises(AssertionError, match=r"a push was applied \d"):
        play(seeds_of("async"), tmp_path)

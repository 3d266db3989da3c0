"""To replay one seed: `ClusterScenario(seed, empty_folder).play()`."""

import pytest
from simulator.cluster_scenario import ClusterScenario
from simulator.scenario import MODES
from test_simulator import play, quick, seeds_of  # noqa: F401

from fleetps.protocol import replication as r
from fleetps.server.replication import copying
from fleetps.server.replication.copies import Copies
from fleetps.server.replication.job_state import JobState
from fleetps.server.replication.primary import Primary

LOST = "pushes were lost"


def assert_caught(cause, mode, folder):
    """A fault that is put in may also make a job hang or raise, before one shows this cause."""
    for seed in seeds_of(mode):
        try:
            play([seed], folder, ClusterScenario)
        except AssertionError as error:
            if cause in str(error):
                return
    pytest.fail(f"no seed showed that {cause}")


@pytest.mark.parametrize("mode", MODES)
def test_no_answered_push_is_lost_or_doubled_and_the_copies_are_equal(mode, tmp_path):
    faults = play(seeds_of(mode), tmp_path, ClusterScenario)
    kinds = ["server death", "restart", "freeze", "one-way partition", "split", "join", "drained"]
    kinds += ["register down", "failover or move", "save", "load", "ordered row", "equal copies"]
    assert min(faults[kind] for kind in kinds) >= 25, faults


def test_it_catches_an_early_acknowledgement(tmp_path, monkeypatch):
    release = Primary._release

    def answers_at_once(primary):
        ready = [each[1:] for each in primary._withheld]
        primary._withheld.clear()
        return ready + release(primary)

    monkeypatch.setattr(Primary, "_release", answers_at_once)
    assert_caught(LOST, "async", tmp_path)


def test_it_catches_a_missing_fence(tmp_path, monkeypatch):
    receive = Copies.receive

    def acknowledges_any_epoch(copies, message, now):
        links = copies._links.get(message.shard)
        if type(message) is not r.Append or not links or message.epoch >= links.owners.epoch:
            return receive(copies, message, now)
        header = message.cluster, links.me, message.shard, message.epoch, message.since
        index = message.index - (message.entry is None)
        ack = r.Ack(*header, True, index, index, False, message.sent_at)
        return [(f"server{message.sender.partition('.')[0]}", ack)]

    monkeypatch.setattr(Copies, "receive", acknowledges_any_epoch)
    assert_caught(LOST, "async", tmp_path)


def test_it_catches_a_backup_that_forgets_which_pushes_it_has(tmp_path, monkeypatch):
    follow = JobState.follow

    def forgets(state, entry, shard):
        follow(state, entry, shard)
        for session in state._sessions.values():
            session.received, session.responses = session.acked, {}

    monkeypatch.setattr(JobState, "follow", forgets)
    assert_caught("a push was applied 2", "async", tmp_path)


def test_it_catches_a_copy_that_is_one_bit_off(tmp_path, monkeypatch):
    write_piece = copying.write_piece

    def flips_a_bit(shard, piece):
        for dense in piece.last.dense if piece.last else ():
            dense.values.view("u4")[:1] ^= 1
        write_piece(shard, piece)

    monkeypatch.setattr(copying, "write_piece", flips_a_bit)
    assert_caught("differ", "async", tmp_path)

"""What goes on, and what waits, while a server writes a snapshot to a disk that has stalled."""

import numpy as np
import pytest
from nodes import KEY, Disk, started, step, weights, work

from fleetps.formats import checkpoint, folder
from fleetps.protocol import messages as m
from fleetps.server.checkpoints import snapshot

SAVE_ID, ROWS = "0123456789abcdef", 600_000


@pytest.fixture
def saving(request, tmp_path, monkeypatch):
    """Worker "a" has begun a save of rows and weights that are all 1."""
    monkeypatch.setattr(snapshot, "_MAX_DENSE_COPY_BYTES", getattr(request, "param", 2**20))
    node, a, b = started("async", "ab", disk=(disk := Disk()), any_path=True)
    b.ask(step(ids=range(ROWS)))
    a.ask(m.ClaimSave(where := m.Folder(str(tmp_path), ""), SAVE_ID))
    a.ask(m.Hold(False, []))
    disk.is_stalled = True
    assert "a" not in a.send(m.Save(where, SAVE_ID)) | work(node)

    def finish():
        """Returns the answers that were held back, and the distinct values that were saved."""
        disk.is_stalled = False
        disk.catch_up()
        answers = work(node)
        a.ask(m.Commit([answers["a"].reply.part], {}, {}))
        saved, data = checkpoint.CHECKPOINT.read(tmp_path), folder.data_folder(tmp_path, SAVE_ID)
        pieces = [checkpoint.read_piece(data, file, 1) for file in saved.files]
        ids = np.concatenate([piece["ids"] for piece in pieces if "ids" in piece])
        assert np.array_equal(np.sort(ids), np.arange(ROWS))
        return answers, set(np.concatenate([piece["values"] for piece in pieces], None).tolist())

    return node, b, finish


def test_pushes_edits_and_shrinking_go_on_and_the_checkpoint_has_none_of_them(saving):
    node, b, finish = saving
    assert weights(b.send(step(ids=range(ROWS - 500, ROWS + 500)))["b"]) == [2, 2]
    assert b.ask(m.Shrink(["t"], 0, 0, 0)).value > 1000
    b.ask(m.WriteRows("t", 0, np.arange(-3000, 3000), np.full(6000, 7, np.float32)))
    assert node.shards[0].checkpoints.is_busy
    assert finish()[1] == {1}


def test_writers_that_outrun_the_save_wait_and_lose_nothing(saving):
    node, b, finish = saving
    pushes = 0
    while "b" in b.send(step(ids=range(pushes * 20_000, (pushes + 1) * 20_000))):
        pushes += 1
    table = node.shards[0].shard.sparse["t"]
    assert 3 * 2**20 < table.snapshot_row_bytes < 4 * 2**20
    answers, values = finish()
    assert values == {1} and weights(answers["b"]) == [pushes + 2] * 2
    assert (table.read(np.arange(ROWS), 0, True) == 2).sum() == (pushes + 1) * 20_000
    assert table.snapshot_row_bytes == 0


@pytest.mark.parametrize("request_", [m.ResetState("t"), m.DropOptimizer(KEY, 5)])
def test_a_change_that_would_spoil_the_snapshot_waits_for_its_end(saving, request_):
    _, b, finish = saving
    assert "b" not in b.send(request_)
    answers, values = finish()
    assert values == {1} and type(answers["b"].reply) is m.Reply


@pytest.mark.parametrize("saving", [0], indirect=True)
def test_pushes_wait_for_dense_weights_that_are_too_large_to_copy(saving):
    _, b, finish = saving
    assert "b" not in b.send(step(ids=[1]))
    answers, values = finish()
    assert values == {1} and weights(answers["b"]) == [2, 2]

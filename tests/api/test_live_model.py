"""A model that follows a folder while it is called."""

import concurrent.futures
import copy
import gc
import os
import pickle
import threading
import tracemalloc

import pytest
import torch
from support import wait_until
from test_checkpoints import cut
from test_deltas import delta_files, flip, no_fsync  # noqa: F401
from torch import nn, optim

import fleetps
from fleetps import CheckpointError, FleetError, LiveModel, SparseEmbedding, fleet
from fleetps.serving import pauses

IDS = torch.arange(8)

pytestmark = pytest.mark.usefixtures("no_fsync")


class Counters(nn.Module):
    """Each step adds 1 to all of its weights, so a call that mixes versions shows it."""

    def __init__(self):
        super().__init__()
        self.named = SparseEmbedding("t", 1, init_scale=0)
        self.stock = nn.Embedding.from_pretrained(torch.zeros(8, 1), freeze=False, sparse=True)
        self.dense = nn.Parameter(torch.zeros(1))
        self.in_closure = lambda: self.dense + 0

    def forward(self, meanwhile=int):
        first = self.named(IDS)[:, 0], self.stock(IDS)[:, 0], self.dense + 0
        meanwhile()
        return torch.cat([*first, self.in_closure(), self.stock(IDS)[:, 0], self.named(IDS)[:, 0]])


def steps_in(output):
    (steps,) = output.unique().tolist()
    return steps


@pytest.fixture
def advance(tmp_path):
    """The folder has step 0, and each call exports the next."""
    model = Counters()
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.5))
    fleet.save_inference_model(tmp_path, model=model, delta=True)

    def step(delta=True):
        optimizer.minimize(-model().sum())
        fleet.save_inference_model(tmp_path, model=model, delta=delta)

    return step


def seen_by_threads(call, work):
    """The versions that each of three threads sees, while this one does the work."""
    stop = threading.Event()

    def serve():
        seen = []
        with torch.inference_mode():
            while not stop.wait(0.0005):
                seen.append(steps_in(call()))
        return seen

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        serving = [pool.submit(serve) for _ in range(3)]
        try:
            work()
        finally:
            stop.set()
    return [each.result() for each in serving]


def test_each_call_sees_one_version_while_deltas_and_bases_land(tmp_path, advance):
    live = LiveModel(Counters(), tmp_path, poll_s=0.001)

    def publish():
        for number in range(30):
            advance(delta=number % 10 != 5)
        wait_until(lambda: live.version == 31, "the last version serves")

    for seen in seen_by_threads(live, publish):
        assert seen == sorted(seen)
        assert len(set(seen)) > 3
    live.close()
    advance()
    assert (steps_in(live()), live.version) == (30, 31)
    assert "fleetps live model" not in [thread.name for thread in threading.enumerate()]
    with pytest.raises(FleetError, match="is closed"):
        live.refresh()


def test_a_compiled_model_or_one_on_the_meta_device_follows_too(tmp_path, advance):
    with torch.device("meta"):
        unallocated = Counters()
    models = unallocated, torch.compile(Counters(), backend="eager"), Counters().half()
    followers = [LiveModel(model, tmp_path, poll_s=None) for model in models]
    for step, delta in enumerate([True, False, True], 1):
        advance(delta)
        assert [live.refresh() and steps_in(live()) for live in followers] == [step] * 3


def test_loading_into_a_model_in_use_mixes_no_versions(tmp_path, advance):
    model = fleetps.load_inference_model(Counters(), tmp_path)

    def reload():
        for _ in range(20):
            advance()
            fleetps.load_inference_model(model, tmp_path)

    assert all(len(set(seen)) > 3 for seen in seen_by_threads(model, reload))
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_call_that_does_not_end_delays_the_version_and_stops_no_other(
    tmp_path, advance, monkeypatch
):
    monkeypatch.setattr(pauses, "PATIENCES_S", (0.01, 0.02))
    monkeypatch.setattr(pauses, "DRAIN_TIMEOUT_S", 0.05)
    live = LiveModel(Counters(), tmp_path, poll_s=None)
    loaded = fleetps.load_inference_model(Counters(), tmp_path)
    advance()
    reload = lambda: fleetps.load_inference_model(loaded, tmp_path)  # noqa: E731
    for model, update in ((live, live.refresh), (loaded, reload)):
        meeting = threading.Barrier(2, timeout=60)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            slow = pool.submit(model, lambda meeting=meeting: (meeting.wait(), meeting.wait()))
            meeting.wait()
            with pytest.raises(FleetError, match=r"smaller batches|Nothing was loaded"):
                update()
            assert steps_in(model()) == 0
            meeting.wait()
        assert steps_in(slow.result()) == 0
        update()
        assert steps_in(model()) == 1
    with pytest.raises(FleetError, match="within its own call"):
        live(live.refresh)
    assert steps_in(live(live)) == 1


@pytest.mark.parametrize("damage", [cut, flip, os.unlink])
def test_a_damaged_delta_leaves_the_last_good_version_and_is_reported(
    tmp_path, advance, caplog, damage
):
    live = LiveModel(Counters(), tmp_path, poll_s=None)
    for _ in range(3):
        advance()
    whole = (path := delta_files(tmp_path)[1]).read_bytes()
    damage(path)
    with pytest.raises(CheckpointError, match=path.name):
        live.refresh()
    polling = LiveModel(Counters(), tmp_path, poll_s=0.002)
    assert [steps_in(live()), steps_in(polling()), live.version] == [1, 1, 2]
    path.with_name("mended").write_bytes(whole)
    path.with_name("mended").replace(path)
    wait_until(lambda: polling.version == 4, "the mended delta is taken")
    assert [live.refresh(), live.refresh(), steps_in(live())] == [True, False, 3]
    (report,) = caplog.messages
    assert "goes on serving version 2" in report and path.name in report


def test_an_export_of_another_model_is_reported_and_not_served(tmp_path, advance, caplog):
    advance()
    live = LiveModel(model := Counters(), tmp_path, poll_s=0.002)
    fleet.save_inference_model(tmp_path, model=nn.Linear(1, 1))
    wait_until(lambda: "does not match the model" in caplog.text, "it is reported")
    assert steps_in(live()) == 1
    with pytest.raises(fleetps.ConfigurationError, match="belongs to a LiveModel"):
        fleetps.load_inference_model(model, tmp_path)
    for poll_s in (0, -1, "1", float("nan")):
        with pytest.raises(fleetps.ConfigurationError, match="poll_s"):
            LiveModel(Counters(), tmp_path, poll_s)
    with pytest.raises(CheckpointError, match="is not a folder"):
        LiveModel(Counters(), tmp_path / "nothing")


def test_it_follows_a_url_and_its_copies_keep_their_version(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    table, url = SparseEmbedding("t", 1), f"memory://{tmp_path.name}/export"
    for value, delta in enumerate([True, True, True, False, True]):
        table.assign(IDS[value:], torch.full((8 - value, 1), float(value)))
        fleet.save_inference_model(url, model=table, delta=delta)
        if not value:
            live = LiveModel(served := SparseEmbedding("t", 1), url, poll_s=None)
        live.refresh()
        assert live(IDS).equal(table(IDS))
        if value == 1:
            copies = copy.deepcopy(served), pickle.loads(pickle.dumps(served))
    assert [each(IDS).sum() for each in copies] == [7, 7]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_goes_on_following(tmp_path, advance):
    live, (reading, writing) = LiveModel(Counters(), tmp_path, poll_s=0.002), os.pipe()
    if not (child := os.fork()):
        status = 1
        try:
            os.write(writing, bytes([int(steps_in(live()))]))
            wait_until(lambda: steps_in(live()) == 1, "the child serves the next version")
            status = 0
        finally:
            os._exit(status)
    os.close(writing)
    assert os.read(reading, 1) == b"\0"
    advance()
    assert os.waitpid(child, 0)[1] == 0


def test_memory_stays_flat_while_rows_come_and_go(tmp_path):
    table, held = SparseEmbedding("t", 64, max_rows=200), []
    fleet.save_inference_model(tmp_path, model=table, delta=True)
    live = LiveModel(served := SparseEmbedding("t", 64, max_rows=200), tmp_path, poll_s=None)
    only_serving = [tracemalloc.Filter(True, "*/serving/*", all_frames=True)]
    tracemalloc.start(4)
    try:
        for number in range(100):
            table.assign(IDS + 8 * number, torch.randn(8, 64))
            fleet.save_inference_model(tmp_path, model=table, delta=True)
            live.refresh()
            if number % 34 == 31:
                gc.collect()
                traces = tracemalloc.take_snapshot().filter_traces(only_serving).traces
                held.append(sum(trace.size for trace in traces))
    finally:
        tracemalloc.stop()
    torch.testing.assert_close(served.export(), table.export(), rtol=0, atol=0)
    assert len(delta_files(tmp_path)) == 100
    assert 200 * 256 < min(held) <= max(held) < 3 * 200 * 256  # 800 rows have passed through.


def test_unknown_ids_are_counted_and_warned_of_once(tmp_path, caplog):
    fleet.init(servers=2)
    names = [f"user {number}" for number in range(600)]
    right, wrong = fleetps.hash_ids(names, "user"), fleetps.hash_ids(names, "User")
    (table := SparseEmbedding("t", 2)).assign(right[:500], torch.zeros(500, 2))
    fleet.save_inference_model(tmp_path, model=table)
    served = fleetps.load_inference_model(SparseEmbedding("t", 2, padding_idx=0), tmp_path)
    asked = torch.stack([right, wrong, right]).T
    expected = torch.stack([known := torch.arange(600) < 500, known & False, known]).T
    for module in (table, served):
        assert module.contains(asked).equal(expected)
        assert module.contains(asked[:0]).shape == (0, 3)
    for ids in [right] * 4 + [torch.tensor([0])] * 1100:
        served(ids)
    assert "unknown_ids=400 of 2400" in repr(served)
    assert not caplog.messages
    for _ in range(6):
        served(wrong)
    (warning,) = caplog.messages
    assert "1200 of the last 1200 ids that were looked up in table 't'" in warning


def test_a_model_that_was_built_in_inference_mode_follows(tmp_path, advance):
    with torch.inference_mode():
        live = LiveModel(Counters(), tmp_path, poll_s=None)
    for step, delta in enumerate([True, False, True], 1):
        advance(delta)
        assert live.refresh() and steps_in(live()) == step


def test_load_hooks_see_the_whole_of_each_version(tmp_path, advance):
    model, keys, cached = Counters(), [], []
    model.register_load_state_dict_pre_hook(lambda _, state, *rest: keys.append(sorted(state)))
    model.register_load_state_dict_post_hook(lambda *_: cached.append(steps_in(model())))
    live = LiveModel(model, tmp_path, poll_s=None)
    advance()
    live.refresh()
    assert (keys, cached) == ([["dense", "stock.weight"]] * 2, [0, 1])


def test_a_delta_follows_a_loaded_table_that_was_loaded_again(tmp_path):
    table, frozen = SparseEmbedding("t", 1), SparseEmbedding("t", 1)
    for value in (1.0, 2.0):
        table.assign(IDS, torch.full((8, 1), value))
        fleet.save_inference_model(tmp_path / "first", model=table)
        fleetps.load_inference_model(frozen, tmp_path / "first")
        for _ in range(2):
            fleet.save_inference_model(tmp_path / "second", model=frozen, delta=True)
        served = fleetps.load_inference_model(SparseEmbedding("t", 1), tmp_path / "second")
        assert (steps_in(served(IDS)), len(delta_files(tmp_path / "second"))) == (value, 1)

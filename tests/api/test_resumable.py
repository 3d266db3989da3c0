"""`fleet.resumable` trains every batch once, through restarts and loads."""

import collections
import itertools

import numpy as np
import pytest
import torch
from clusters import Cluster, needs_etcd
from support import JOBS
from test_deltas import no_fsync  # noqa: F401
from torch import nn, optim
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import fleetps
from fleetps import ConfigurationError, FleetError, fleet
from fleetps.protocol import messages
from fleetps.training import job, positions
from fleetps.training.positions import Position

SAMPLES, PASSES = torch.arange(23), 3

pytestmark = [pytest.mark.usefixtures("no_fsync"), pytest.mark.filterwarnings("ignore")]


class Stream:
    """Each pass takes the next samples of an endless stream, as from a queue."""

    def __init__(self):
        self.offset, self.end, self.reads = 0, 23, 0

    def __iter__(self):
        while self.offset < self.end:
            self.offset, self.reads = self.offset + 1, self.reads + 1
            yield torch.tensor([(self.offset - 1) % 23])
        self.end += 23

    def state_dict(self):
        return {"offset": self.offset, "end": self.end}

    def load_state_dict(self, state):
        vars(self).update(state)


def slot_dataset(folder, lines=23, **options):
    if not (path := folder / f"slots-{lines}.txt").exists():
        path.write_text("".join(f"id:{number}\n" for number in range(lines)))
    options = {"format": "slot:value", "batch_size": 2, "shuffle_buffer": 5} | options
    return fleetps.SlotDataset(path, [fleetps.SparseSlot("id")], **options)


def seeded():
    return torch.Generator().manual_seed(1)


LOADERS = {
    "list": lambda folder: SAMPLES.split(2),
    "shuffled": lambda folder: DataLoader(SAMPLES, 2, shuffle=True),
    "own generator": lambda folder: DataLoader(SAMPLES, 2, shuffle=True, generator=seeded()),
    "torchdata": lambda folder: StatefulDataLoader(SAMPLES, 2, shuffle=True),
    "slots": slot_dataset,
    "slots in a loader": lambda folder: DataLoader(slot_dataset(folder), None),
    "stream": lambda folder: Stream(),
}


def start(mode="async"):
    """The table counts how often each sample has been trained."""
    table = nn.Embedding.from_pretrained(torch.zeros(60, 1), freeze=False, sparse=True)
    strategy = fleet.DistributedStrategy(mode=mode, k_steps=4)
    return table, fleet.distributed_optimizer(optim.SGD(table.parameters(), 1), strategy)


def train(table, optimizer, loader, wrap=iter, accumulates=1, after_batch=int):
    count = itertools.count(1)
    for epoch in range(PASSES):
        getattr(getattr(loader, "dataset", loader), "set_epoch", int)(epoch)
        for batch in wrap(fleet.resumable(loader)):
            (-table(batch["id"].ids if isinstance(batch, dict) else batch).sum()).backward()
            torch.rand(1)  # Dropout moves torch's generator on like this.
            if (number := next(count)) % accumulates == 0:
                optimizer.step()
                optimizer.zero_grad()
            after_batch(number)
    optimizer.step()
    optimizer.zero_grad()
    fleet.barrier_worker()
    return table.weight.detach()[:, 0].tolist()


def check_every_checkpoint(tmp_path, make_loader, saves, mode="async", **options):
    """Training on from each checkpoint must end with each sample trained once in each pass."""
    model, once = start(mode), [PASSES] * 23 + [0] * 37

    def save(number):
        if number in saves:
            fleet.save_persistables(tmp_path / str(number))

    assert train(*model, make_loader(tmp_path), after_batch=save, **options) == once
    fleet.save_persistables(tmp_path / "end")
    for name in [*saves, "end"]:
        fleet.load_model(tmp_path / str(name))
        torch.seed()
        assert train(*model, make_loader(tmp_path), **options) == once, name


@pytest.mark.parametrize("kind", LOADERS)
def test_after_a_load_each_batch_is_trained_once(tmp_path, kind):
    check_every_checkpoint(tmp_path, LOADERS[kind], (5, 12, 23, 29))


@pytest.mark.parametrize("mode", ["async", "sync", "geo"])
def test_it_composes_with_prefetch_and_accumulation(tmp_path, mode):
    def prefetched(batches):
        return fleet.prefetch(batch.clone() for batch in batches)

    saves = 2, 10, 12, 13, 26, 35
    check_every_checkpoint(
        tmp_path, LOADERS["shuffled"], saves, mode, wrap=prefetched, accumulates=5
    )


def test_a_loader_with_a_state_is_not_read_again(tmp_path):
    table, optimizer = start()
    for ids in fleet.resumable(stream := Stream()):
        optimizer.minimize(table(ids).sum())
    fleet.save_persistables(tmp_path)
    fleet.load_model(tmp_path)
    stream = Stream()
    assert not list(fleet.resumable(stream))
    next(fleet.resumable(stream))
    assert (stream.offset, stream.reads) == (24, 1)


def test_a_state_that_needs_a_pickle_falls_back_to_skipping(tmp_path, caplog):
    class Odd(list):
        def state_dict(self):
            return {"reader": object()}

        load_state_dict = None

    check_every_checkpoint(tmp_path, lambda folder: Odd(SAMPLES.split(2)), [17])
    assert "cannot go with a push, since it holds a object" in caplog.text


def test_a_state_keeps_its_types():
    rng = np.random.default_rng(0).bit_generator.state
    state = {1: (2.5, [None, "x", b"y"]), "rng": rng, "t": torch.ones(2, 0), "a": np.int32(3)}
    state |= {"u": torch.tensor(3.0).bfloat16(), "v": np.eye(2)}
    back = positions.unpack_state(positions.pack_state(collections.OrderedDict(state)))
    assert repr(back) == repr(state)


@pytest.mark.parametrize("kind", ["list", "slots"])
def test_other_data_is_trained_from_its_start(tmp_path, caplog, kind):
    model = start()
    train(*model, LOADERS[kind](tmp_path))
    fleet.save_persistables(tmp_path / "monday")
    fleet.load_model(tmp_path / "monday")
    other = slot_dataset(tmp_path, 30) if kind == "slots" else torch.arange(30).flip(0).split(2)
    assert train(*model, other)[:31] == [2 * PASSES] * 23 + [PASSES] * 7 + [0]
    assert "starts at its first batch" in caplog.text


def test_a_load_or_a_second_loop_within_a_loop_is_refused(tmp_path):
    start()
    fleet.save_persistables(tmp_path)
    with pytest.raises(FleetError, match="loaded in the middle"):
        for _ in fleet.resumable(SAMPLES):
            fleet.load_model(tmp_path)
    with pytest.raises(FleetError, match="loops are running at once"):
        list(zip(fleet.resumable(SAMPLES), fleet.resumable(SAMPLES), strict=True))


def test_a_load_is_refused_in_the_batches_that_prefetch_has_read(tmp_path):
    table, optimizer = start()
    fleet.save_persistables(tmp_path)
    with pytest.raises(FleetError, match="loaded in the middle"):
        for ids in fleet.prefetch(fleet.resumable(SAMPLES[:2].split(1))):
            optimizer.minimize(-table(ids).sum())
            fleet.load_model(tmp_path)
    assert train(table, optimizer, SAMPLES.split(2))[:23] == [PASSES] * 23


@pytest.mark.parametrize(
    "other", [{"num_workers": 2}, {"shuffle_buffer": 1}, {"batch_size": 3}], ids=str
)
def test_slots_are_read_as_before_within_a_pass(tmp_path, other):
    """Skipping so many batches would train some lines twice, and others never."""

    def make(num_workers=0, **options):
        dataset = slot_dataset(tmp_path, **{"shuffle_buffer": 0} | options)
        return DataLoader(dataset, None, num_workers=num_workers)

    def save(number):
        if number == 17:
            fleet.save_persistables(tmp_path / "17")

    train(*(model := start()), make(), after_batch=save)
    fleet.load_model(tmp_path / "17")
    with pytest.raises(ConfigurationError, match=f"with {next(iter(other))}="):
        train(*model, make(**other))


def test_slots_may_be_read_another_way_between_passes(tmp_path):
    table, optimizer = start()
    for batch in fleet.resumable(DataLoader(slot_dataset(tmp_path), None)):
        optimizer.minimize(-table(batch["id"].ids).sum())
    fleet.save_persistables(tmp_path / "saved")
    fleet.load_model(tmp_path / "saved")
    loader = DataLoader(slot_dataset(tmp_path, batch_size=3), None)
    assert train(table, optimizer, loader)[:23] == [PASSES] * 23


def test_a_step_after_the_loop_ends_the_pass():
    """So the number of workers may change there, also with gradient accumulation."""
    train(*start(), SAMPLES.split(2), accumulates=5)
    recorded = job.current().router().ask_coordinator(messages.ReadPositions()).positions
    assert positions.find(recorded, 0, 2, None).passes == PASSES


@needs_etcd
def test_positions_outlast_failovers(processes):
    """The coordinator's server dies each time that the worker has."""
    cluster = Cluster(processes, 3, "--replicas=2", "--shards=2")
    for dies_at in (5, 9):
        cluster.workers(1, JOBS / "counting_batches.py", dies_at)[0].finish(succeeds=False)
        cluster.settle()
        cluster.kill(cluster.owners()[0][0])
    (worker,) = cluster.workers(1, JOBS / "counting_batches.py", 0)
    assert "counts 36 [1.0]" in worker.finish()


def test_a_killed_worker_goes_on_where_the_tables_are(processes):
    endpoints, script = processes.serve(1), JOBS / "counting_batches.py"
    for dies_at in (5, 7, 9):
        processes.workers(1, endpoints, script, dies_at)[0].finish(succeeds=False)
    assert "counts 36 [1.0]" in processes.workers(1, endpoints, script, 0)[0].finish()


def test_the_number_of_workers_may_change_between_passes(processes):
    script = JOBS / "counting_batches.py"
    (processes.folder / "saves").mkdir()
    flags = "--checkpoint-dir", processes.folder
    for workers, loads in ((2, []), (3, ["saves/end"])):
        for each in processes.workers(workers, processes.serve(1, *flags), script, 0, *loads):
            assert "counts 36 [1.0]" in each.finish()


def test_another_number_of_workers_is_refused_within_a_pass():
    def find(recorded, worker, workers):
        saved = {index: positions.encode(each) for index, each in enumerate(recorded)}
        return positions.find(saved, worker, workers, None)

    ended, within = Position(2, passes=3), Position(2, passes=3, batches=1)
    for recorded in ([ended, within], [ended], [ended, Position(2, passes=2)]):
        with pytest.raises(ConfigurationError, match="Finish the pass with 2 workers"):
            find(recorded, 0, 3)
    first = find([ended, ended], 0, 3)
    first.passes = 5  # It runs ahead, and the other two start late.
    assert [find([first, ended], worker, 3).passes for worker in range(3)] == [5, 3, 3]


@pytest.mark.parametrize("processes_of_loader", [0, 2])
def test_torchdata_resumes_a_slot_dataset(tmp_path, processes_of_loader):
    def make():
        dataset = slot_dataset(tmp_path)
        dataset.set_epoch(4)
        return StatefulDataLoader(dataset, None, num_workers=processes_of_loader)

    def ids_of(batches):
        return [batch["id"].ids.tolist() for batch in batches]

    batches = iter(loader := make())
    before, state = ids_of(itertools.islice(batches, 5)), loader.state_dict()
    (resumed := make()).load_state_dict(state)
    assert ids_of(resumed) == (rest := ids_of(batches))
    assert ids_of(resumed) == before + rest


def test_a_slot_dataset_refuses_the_state_of_another(tmp_path):
    state = slot_dataset(tmp_path).state_dict()
    for name, options in {"batch_size": {"batch_size": 3}, "files_checksum": {"lines": 9}}.items():
        with pytest.raises(ConfigurationError, match=f"with {name}="):
            slot_dataset(tmp_path, **options).load_state_dict(state)


HALVING = """
import time, torch
from fleetps import fleet

table = torch.nn.Embedding.from_pretrained(torch.ones(4, 1), freeze=False, sparse=True)
strategy = fleet.DistributedStrategy(mode="sync")
optimizer = fleet.distributed_optimizer(torch.optim.SGD(table.parameters(), 0.0), strategy)
for epoch in range(2):
    for ids in fleet.resumable([torch.arange(4)]):
        optimizer.minimize(table(ids).sum())
        time.sleep(0.3 * fleet.worker_index())
    with torch.no_grad():
        table.weight.mul_(0.5)
fleet.barrier_worker()
print("weight", table.weight[0].item())
"""


def test_the_end_of_a_pass_does_not_make_another_workers_edit_early(processes):
    (processes.folder / "halving.py").write_text(HALVING)
    for worker in processes.workers(2, processes.serve(1), "halving.py"):
        assert "weight 0.25" in worker.finish()

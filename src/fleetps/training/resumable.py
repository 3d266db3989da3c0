"""Yields the batches that the tables have not seen, and has each step record how far that is."""

import contextvars
import itertools
import logging
import weakref
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from msgspec.structs import replace
from torch.utils.data import DataLoader, IterableDataset

from fleetps.errors import ConfigurationError, FleetError
from fleetps.protocol import messages as m
from fleetps.training import positions
from fleetps.training.job import Job, if_worker
from fleetps.training.positions import Position, Start

log = logging.getLogger(__name__)

Batch = TypeVar("Batch")


class _Place(NamedTuple):
    position: bytes
    is_end: bool  # Of a pass.
    loads: int  # Those that the worker had taken up when the pass began.


Reached = list[_Place]


@dataclass
class _Passes:
    """The passes of a script's loops, since the worker started or last loaded a checkpoint."""

    loads: int
    saved: Position  # What the servers had then.
    begun: int = 0


_passes: "weakref.WeakKeyDictionary[Job, _Passes]" = weakref.WeakKeyDictionary()
_read_ahead = contextvars.ContextVar[Reached | None]("read_ahead", default=None)


def resumable(loader: Iterable[Batch]) -> Iterator[Batch]:
    if (job := if_worker()) is None:
        yield from loader
        return
    reader = _Reader(loader)
    passes = _passes.get(job)
    if passes is None or passes.loads != job.adopted_loads:
        passes = _passes[job] = _read_passes(job, reader)
    saved, number = passes.saved, passes.begun
    passes.begun += 1
    if number < saved.passes:
        saved.origin = saved.origin or reader.describe()  # It has none in a new era.
        return
    position = _begin(job, reader, saved, number)
    saved.origin = position.origin
    for batch in reader.batches:
        position.batches, position.state = position.batches + 1, reader.state()
        _reach(job, _Place(positions.encode(position), False, passes.loads))
        yield batch
        _require_current(job, passes, number)
    end = replace(position, passes=number + 1, batches=0, start=None, state=reader.state())
    _reach(job, _Place(positions.encode(end), True, passes.loads))


def read_ahead(batches: Iterable[Batch], reached: deque[Reached]) -> Iterator[Batch]:
    """Yields batches that are trained later, so the worker's position must not move yet.

    `reached` gains an entry for each batch and one for the end, to be passed to `catch_up`.
    """
    source = iter(batches)
    while True:
        reached.append([])
        token = _read_ahead.set(reached[-1])
        try:
            batch = next(source)
        except StopIteration:
            return
        finally:
            _read_ahead.reset(token)
        yield batch


def catch_up(job: Job, reached: Reached) -> None:
    for place in reached:
        _reach(job, place)


def _reach(job: Job, place: _Place) -> None:
    if (reached := _read_ahead.get()) is not None:
        return reached.append(place)
    _require_no_load(job, place.loads)
    if place.is_end:
        job.end_pass(place.position)
    job.position = place.position  # If gradients still accumulate, their step records the end.


def _read_passes(job: Job, reader: "_Reader[Any]") -> _Passes:
    recorded = job.router(job.timeout_s).ask_coordinator(m.ReadPositions()).positions
    index = job.rank.index
    saved = positions.find(recorded, index, job.rank.worker_num, reader.files)
    if saved.origin and not reader.has_same_data(saved.origin):
        log.warning(
            "worker %d starts at its first batch, since its loader does not begin as it did when "
            "the tables were trained. If this is the same data, give it the same order each time.",
            index,
        )
        saved = Position(saved.workers, saved.era)
    elif saved.passes or saved.batches:
        log.warning(
            "worker %d skips what the tables have seen: %d passes and %d batches.",
            index, saved.passes, saved.batches,
        )  # fmt: skip
    elif saved.era and not saved.origin:
        log.warning(
            "worker %d starts at its first batch, since the tables were trained by another number "
            "of workers, on other files.", index,
        )  # fmt: skip
    return _Passes(job.adopted_loads, saved)


def _begin(job: Job, reader: "_Reader[Any]", saved: Position, number: int) -> Position:
    """Brings the reader to the first batch to yield, and returns the position before that."""
    start = saved.start or saved.origin
    if number == saved.passes and saved.batches and start:
        reader.require_settings(start)
        if reader.repeats(start):
            reader.skip(saved)
            return replace(saved)
        log.warning(
            "worker %d trains %d batches' worth of this pass again, since its loader does not "
            "begin it as it did before. Seed its shuffle by the epoch, or give it a state_dict().",
            job.rank.index, saved.batches,
        )  # fmt: skip
    elif number == saved.passes and saved.state:
        reader.follow(saved.state)
    fresh = replace(saved, passes=number, batches=0, start=None, state=None)
    return replace(fresh, start=reader.begin()) if number else replace(fresh, origin=reader.begin())


def _require_no_load(job: Job, loads: int) -> None:
    if loads != job.adopted_loads:
        raise FleetError(
            "a checkpoint was loaded in the middle of a fleet.resumable loop, whose place is no "
            "longer that of the tables. Leave the loop, load, and run it from its first epoch."
        )


def _require_current(job: Job, passes: _Passes, number: int) -> None:
    _require_no_load(job, passes.loads)
    if passes.begun != number + 1:
        raise FleetError(
            "two fleet.resumable loops are running at once, and a worker has one position. Join "
            "the loaders first, as in fleet.resumable(zip(first, second))."
        )


class _Reader(Generic[Batch]):
    """One pass over a loader, which may be an iterator that cannot begin again."""

    def __init__(self, loader: Iterable[Batch]) -> None:
        self._loader: Any = loader
        self.batches: Iterator[Batch] = iter(())
        self._start: Start | None = None
        self._is_empty = False
        self._has_state = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        dataset = getattr(loader, "dataset", loader)
        self.files: int | None = getattr(dataset, "_files_checksum", None)
        self._settings: dict[str, int] = {}
        if isinstance(loader, DataLoader) and isinstance(dataset, IterableDataset):
            processes = {"num_workers": max(loader.num_workers, 1)}  # 0 gives the same order.
            self._settings = getattr(dataset, "_order_settings", {}) | processes
        samplers = (getattr(loader, name, None) for name in ("sampler", "batch_sampler"))
        owners = (loader, *(getattr(sampler, "sampler", sampler) for sampler in samplers))
        found = (getattr(owner, "generator", None) for owner in owners)
        own = (generator for generator in found if isinstance(generator, torch.Generator))
        self._generators = list(dict.fromkeys([torch.default_generator, *own]))

    def has_same_data(self, origin: Start) -> bool:
        """The same files are the same data, however they are cut into batches."""
        return self.repeats(origin) if self.files is None else self.files == origin.files

    def require_settings(self, start: Start) -> None:
        """With others, a pass may begin as it did and then go on in another order."""
        for name, earlier in start.settings.items() if self.files == start.files else ():
            if (now := self._settings.get(name, earlier)) != earlier:
                raise ConfigurationError(
                    f"the tables are in the middle of a pass that was read with {name}={earlier}, "
                    f"and this loader has {now}, so samples would be trained twice or never. "
                    f"Finish the pass with {name}={earlier}, or loop over the loader without "
                    "fleet.resumable."
                )

    def repeats(self, start: Start) -> bool:
        """Whether the pass begins as that one did. A loader with a state is taken at its word."""
        if self.files != start.files:
            return False
        return self._has_state or self.begin(start).first_batch == start.first_batch

    def begin(self, like: Start | None = None) -> Start:
        """A shuffled `DataLoader` draws its order when its first batch is asked for."""
        if self._start:
            return self._start
        generators, own_state = self._generators, torch.get_rng_state()
        earlier = dict(zip(generators, like.generators, strict=False)) if like else {}
        for generator, state in earlier.items():
            if state:
                values = bytearray(zlib.decompress(state))
                generator.set_state(torch.frombuffer(values, dtype=torch.uint8))
        before = [generator.get_state() for generator in generators]
        try:
            batches = iter(self._loader)
            first = list(itertools.islice(batches, 1))
            states = [
                None if old.equal(generator.get_state()) else zlib.compress(old.numpy().data)
                for generator, old in zip(generators, before, strict=True)
            ]
        finally:
            if earlier.get(torch.default_generator):  # Dropout must not repeat its masks.
                torch.set_rng_state(own_state)
        self.batches, self._is_empty = itertools.chain(first, batches), not first
        checksum = None if self._has_state else positions.checksum(first)
        self._start = Start(self.files, checksum, states if any(states) else [], self._settings)
        return self._start

    def describe(self) -> Start:
        """As `begin`, for a pass that is not read. Only a first batch needs reading."""
        return Start(self.files) if self._has_state or self.files is not None else self.begin()

    def follow(self, state: bytes) -> None:
        """Begins the pass after the one that ended with that state, such as a stream's offset."""
        if self._has_state and self.files is None:
            self._loader.load_state_dict(positions.unpack_state(state))
            self.begin()
            if self._is_empty:  # Some loaders take the state for the end of the pass before.
                self._start = None

    def skip(self, saved: Position) -> None:
        start = saved.start or saved.origin
        if self._has_state and saved.state is not None:
            self._loader.load_state_dict(positions.unpack_state(saved.state))
            self.begin(start)
            return
        self.begin(start)
        next(itertools.islice(self.batches, saved.batches, saved.batches), None)

    def state(self) -> bytes | None:
        if not self._has_state:
            return None
        state = self._loader.state_dict()
        try:
            return positions.pack_state(state)
        except (TypeError, ValueError) as error:
            self._has_state = False
            log.warning(
                "the state_dict() of the %s cannot go with a push, since %s. After a restart, "
                "fleet.resumable skips its batches instead.", type(self._loader).__name__, error,
            )  # fmt: skip
            return None

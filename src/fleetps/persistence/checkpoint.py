"""Leads the shards through a save or a load. `server.checkpoints.transfers` lists the stages."""

import contextlib
import functools
import logging
import os
from pathlib import Path

from msgspec.structs import replace

from fleetps.errors import CheckpointError, CheckpointMismatchError
from fleetps.formats import folder, matching
from fleetps.formats.matching import Matching, Unmatched
from fleetps.persistence.cut import despite_failovers, hold_at_a_cut, leading
from fleetps.protocol import messages as m
from fleetps.protocol.placement import COORDINATOR
from fleetps.protocol.specs import ParameterSpec
from fleetps.training import discovery, named_tables, worker_state
from fleetps.training.job import Job
from fleetps.training.worker import counts_of
from fleetps.util import signals
from fleetps.util.locations import PathOrUrl, locate

log = logging.getLogger(__name__)


def save(job: Job | None, dirname: PathOrUrl) -> None:
    where = _folder(dirname)
    if job is None:
        return
    job.check_training()
    job.has_trained = True
    if job.rank.index != 0:
        job.skipped_save = where.path, job.client.seq
        return
    with job.operation_lock.for_saving():
        for machine in job.machines:
            machine.before_save()
        names = {parameter.place: parameter.name for parameter in _parameters(job)}
        worker_state.warn_of_unsaved_buffers(job.plans)
        state, router = worker_state.dump(job.plans), job.router(job.timeout_s)

        def attempt() -> None:
            with leading(router):
                router.ask_coordinator(m.ClaimSave(where, save_id := folder.new_id()))
                hold_at_a_cut(router, is_load=False)
                parts = [reply.part for reply in router.broadcast(m.Save(where, save_id))]
                router.ask_coordinator(m.Commit(parts, names, state))

        despite_failovers(router, attempt, only_if_it_fails=True)
    log.info("saved a checkpoint to %s", dirname)


def load(job: Job | None, dirname: PathOrUrl, strict: bool) -> Unmatched:
    where = _folder(dirname)
    if job is None:
        return Unmatched([], [], [])
    if job.skipped_save == (where.path, job.client.seq):
        raise CheckpointError(
            f"worker {job.rank.index} loads {dirname}, which the first worker may not have saved "
            "yet. Call fleet.barrier_worker() between the save and the load."
        )
    with job.operation_lock:
        for machine in job.machines:
            machine.before_load()
        attempt = functools.partial(_load, job, where, strict)
        return despite_failovers(job.router(job.timeout_s), attempt, only_if_it_fails=True)


def _load(job: Job, where: m.Folder, strict: bool) -> Unmatched:
    mine, router = _parameters(job), job.router(job.timeout_s)
    with contextlib.ExitStack() as until_released:
        with leading(router) as release:
            claim = m.ClaimLoad(where, sorted(job.loaded), job.has_trained)
            (saved,) = router.wait(claimed := job.client.submit({COORDINATOR: claim}))
            found, loads = _match(job, mine, saved, strict), counts_of(claimed).loads
            if not saved.is_loaded:
                for machine in job.machines:
                    machine.mode.send_edits()  # They last where the checkpoint has nothing.
                router.broadcast(m.Check(where, saved.id, found.plan if found else None))
                hold_at_a_cut(router, is_load=True)
                # From here on the load cannot be given up. The release tells that it was made.
                until_released.enter_context(signals.uninterruptible)
                router.wait(loading := job.client.submit(router.to_all(m.Load())))
                job.adopt_load(saved.worker_state, found.places if found else None)
                release.has_loaded, loads = True, counts_of(loading).loads
                release.worker_state = worker_state.dump(job.plans) if found else None
                log.info("loaded the checkpoint %s", saved.folder)
                if (loss := job.connection.launch.loss) and not job.adopted_loads:
                    log.warning("%s. It goes back to the checkpoint %s.", loss, saved.folder)
        if saved.is_loaded:
            job.adopt_load(job.read_worker_state(router), None)
            if saved.has_moved_on:
                log.warning(
                    "worker %d goes on from the live tables, since this job has already loaded or "
                    "saved %s. A second call would roll every worker back to it.",
                    job.rank.index, saved.folder,
                )  # fmt: skip
        job.loaded.add(saved.id)
        job.adopted_loads = loads
    return found.unmatched if found else Unmatched([], [], [])


def _match(job: Job, mine: list[ParameterSpec], saved: m.Contents, strict: bool) -> Matching | None:
    """Returns None if nothing is wrapped yet. The servers then take all, and the model must fit."""
    theirs = [parameter for listed in saved.declarations.values() for parameter in listed]
    if theirs and not job.machines:
        if not strict:
            raise CheckpointError(
                f"strict=False loads what matches the model, but no optimizer is wrapped yet. Load "
                f"{saved.folder} after distributed_optimizer."
            )
        log.warning(
            "the model gets its parameters from %s when its optimizer is wrapped.", saved.folder
        )
        return None
    declared = {parameter.table for parameter in theirs}
    untrained = ((key, spec) for key, spec in saved.tables.items() if key not in declared)
    theirs += [matching.named_table(key, spec.dim, spec.rule) for key, spec in untrained]
    found = matching.match(mine, theirs, strict)
    worker_state.compare_buffers(job.plans, saved.worker_state, found.unmatched)
    if any(found.unmatched) and strict:
        raise CheckpointMismatchError(
            f"{saved.folder} does not match the model. Nothing was loaded.\n{found.unmatched}\n"
            "Call distributed_model and wrap every optimizer first, as the script that saved did. "
            "strict=False loads what matches."
        )
    if any(found.unmatched):
        log.warning("%s is loaded, except for:\n%s", saved.folder, Unmatched(*found.unmatched))
    if by_order := found.unmatched.by_order:
        log.warning(
            "some parameters take their values from %s by their order, and not by name: %s. If one "
            "of them is new, it gets another's values. Give it a name of its own in the model and "
            "load with strict=False, or initialize it again after the load.",
            saved.folder, matching.name_pairs(by_order),
        )  # fmt: skip
    return found


def _parameters(job: Job) -> list[ParameterSpec]:
    """The model as it is now: the optimizers' parameters, and the tables that are in none."""
    names, entries = discovery.declared_names(), [e for plan in job.plans for e in plan.entries]
    trained = {entry.table for entry in entries}
    untrained = (table for table in named_tables.of_job(job.reads) if table not in trained)
    return [
        *(
            replace(spec, name=names.get(id(parameter), spec.name))
            for spec, parameter, _ in entries
        ),
        *(matching.named_table(table.key, table.dim, None) for table in untrained),
    ]


def _folder(dirname: PathOrUrl) -> m.Folder:
    if not isinstance(dirname, str | os.PathLike):
        raise TypeError(
            f"a checkpoint's folder is a {type(dirname).__name__}. Pass its path alone: Paddle's "
            "executor and program are left out."
        )
    name, location = os.fsdecode(dirname), locate(dirname)
    # A relative path stays as it was written, since "./~" must not become "~".
    is_relative = isinstance(location, Path) and not location.is_absolute()
    return m.Folder(name if is_relative else str(location), os.getcwd())

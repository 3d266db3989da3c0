"""The Fleet API: Paddle's names and meanings, over torch.

fleet.init()
optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters()))
for batch in loader:
    optimizer.minimize(loss_of(model, batch))
fleet.stop_worker()
"""

import copy
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeVar, overload

from msgspec.structs import asdict
from torch import nn
from torch.optim import Optimizer

from fleetps.errors import ConfigurationError
from fleetps.formats.matching import Unmatched
from fleetps.launch import ranks
from fleetps.launch.ranks import PaddleCloudRoleMaker, Role, UserDefinedRoleMaker, current_rank
from fleetps.persistence import checkpoint, export
from fleetps.protocol.placement import Placement
from fleetps.server.lifetime import UntilWorkersStop
from fleetps.server.options import Options
from fleetps.server.process import Server
from fleetps.strategy import DistributedStrategy, DistributeTranspilerConfig, check_strategy
from fleetps.training import collectives as util
from fleetps.training import discovery, job, metrics, worker_state
from fleetps.training import optimizer as _optimizer
from fleetps.training import prefetch as _prefetch
from fleetps.training import resumable as _resumable
from fleetps.training import shrink as _shrink
from fleetps.util.locations import locate

__all__ = [
    "DistributeTranspilerConfig",
    "DistributedStrategy",
    "PaddleCloudRoleMaker",
    "Role",
    "UserDefinedRoleMaker",
    "barrier_worker",
    "distributed_model",
    "distributed_optimizer",
    "init",
    "init_server",
    "init_worker",
    "is_first_worker",
    "is_server",
    "is_worker",
    "load_model",
    "metrics",
    "prefetch",
    "refresh",
    "resumable",
    "run_server",
    "save_inference_model",
    "save_persistables",
    "server_endpoints",
    "server_index",
    "server_num",
    "shrink",
    "stats",
    "stop_worker",
    "util",
    "worker_index",
    "worker_num",
]

_Batch = TypeVar("_Batch")
_Model = TypeVar("_Model", bound=nn.Module)

_server: Server | None = None


def init(
    role_maker: UserDefinedRoleMaker | PaddleCloudRoleMaker | None = None,
    is_collective: bool = False,
    strategy: DistributedStrategy | None = None,
    *,
    servers: int | str | Iterable[str] | None = None,
) -> None:
    """Joins the job, starting its servers if that falls to this process.

    The first call that needs a job does this by itself. After `stop_worker()`, it starts a new
    one, in a script that runs alone.

    Args:
        role_maker: This process's place. By default the environment gives it.
        is_collective: Must be False; use DDP for all-reduce training.
        strategy: For optimizers that are given none. Its `timeout_s` holds outside them too.
        servers: How many servers to start, or the endpoints of running ones. It overrides
            `FLEETPS_SERVERS` and `FLEETPS_ENDPOINTS`.
    """
    ranks.refuse_collective(is_collective)
    if strategy is not None:
        check_strategy(strategy)
    keeps_rank = job.is_started() and role_maker is None and servers is None
    rank = current_rank() if keeps_rank else ranks.find_rank(role_maker, servers)
    if job.in_helper_process():
        ranks.chosen = ranks.chosen if job.is_started() else rank
        return
    job.start(rank, copy.copy(strategy or DistributedStrategy()))
    if strategy and (running := job.if_worker()):
        running.strategy = copy.copy(strategy)
    elif strategy:
        job.server_strategy = copy.copy(strategy)


def is_worker() -> bool:
    return current_rank().is_worker


def is_server() -> bool:
    """True only where Paddle's variables or a role maker make the script itself a server."""
    return current_rank().role is Role.SERVER


def is_first_worker() -> bool:
    return is_worker() and worker_index() == 0


def worker_index() -> int:
    """From 0. On a server it is 0, so that the lines before the script branches still run."""
    return current_rank().worker_index


def worker_num() -> int:
    return current_rank().worker_num


def server_index() -> int:
    """This server's place in `server_endpoints()`. On a worker it is 0."""
    return current_rank().index if is_server() else 0


def server_num() -> int:
    running = job.existing()
    return len(running.client.endpoints) if running else current_rank().server_num


@overload
def server_endpoints(to_string: Literal[False] = False) -> list[str]: ...
@overload
def server_endpoints(to_string: Literal[True]) -> str: ...
def server_endpoints(to_string: bool = False) -> list[str] | str:
    """Each server's `host:port`, in order; with `to_string`, joined by commas as in Paddle."""
    running, listed = job.existing() or job.if_worker(), current_rank().servers
    if running:
        endpoints = running.client.endpoints
    else:
        endpoints = list(map(str, listed)) if isinstance(listed, tuple) else []
    return ",".join(endpoints) if to_string else list(endpoints)


def init_server(dirname: str | os.PathLike[str] | None = None) -> None:
    """Opens this server's port, and loads its share of the checkpoint in `dirname`, if given.

    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
    """
    global _server
    rank = current_rank()
    if rank.role is not Role.SERVER or not isinstance(rank.servers, tuple):
        raise ConfigurationError(
            f"worker {rank.index} cannot serve. Put this call under `if fleet.is_server():`."
        )
    if _server and dirname is not None:
        raise ConfigurationError(f"this server is open already. Pass {dirname} to the first call.")
    if _server is None:
        options = Options.of_a_job(rank.index, None if dirname is None else locate(dirname))
        server = Server(rank.servers[rank.index], options)
        server.restore(Placement.one_shard_each(rank.server_num), rank.index)
        _server = server


def run_server() -> None:
    """Serves until the last worker has stopped."""
    global _server
    init_server()
    server, _server = _server, None
    assert server is not None
    server.run(UntilWorkersStop((job.server_strategy or DistributedStrategy()).timeout_s))


def init_worker() -> None:
    """Waits until every server has accepted this worker. Optional."""
    job.current().router()


def stop_worker() -> None:
    """Finishes this worker's pushes, brings the trained values into the model, and leaves the job.

    Dense parameters and stock embeddings are then ordinary again. It waits for no other worker:
    call `barrier_worker()` first for the job's final values.
    """
    try:
        if running := job.existing() or job.if_worker():
            running.stop()
    finally:
        discovery.models.clear()


def barrier_worker() -> None:
    """Waits for every running worker and all their pushes, then refreshes the dense parameters."""
    util.barrier()


def refresh() -> None:
    """Brings this worker's weights and `global_step` up to date, and waits for no other worker.

    while training_goes_on():
        fleet.refresh()
        print(optimizer.global_step, evaluate(model))
    """
    if running := job.if_worker():
        running.refresh()


def distributed_optimizer(
    optimizer: Optimizer, strategy: DistributedStrategy | None = None
) -> _optimizer.DistributedOptimizer:
    """Moves an optimizer's parameters and steps to the servers.

        optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters()))
        for batch in loader:
            optimizer.minimize(loss_of(model, batch))

    The first worker to get here sets the initial values, and the others adopt them. Stock
    embeddings with `sparse=True` begin to pull their rows. The same optimizer gives the same
    wrapper, so the call may stand inside the loop. A fresh optimizer over the same parameters takes
    over from the earlier one, once every running worker has made that call.
    """
    return _optimizer.wrap(optimizer, strategy)


def distributed_model(model: _Model) -> _Model:
    """Optional. Returns `model`, whose buffers checkpoints then hold and whose names errors use."""
    if not isinstance(model, nn.Module):
        raise ConfigurationError(f"distributed_model got a {type(model).__name__}. Pass a module.")
    discovery.models.setdefault(model, False)
    if (running := job.existing()) and running.has_worker_state and job.is_started():
        files = running.read_worker_state(running.router(running.timeout_s))
        worker_state.set_buffers(running.plans, files, only_new_models=True)
    return model


def save_persistables(dirname: str | os.PathLike[str]) -> None:
    """Has the servers write one consistent checkpoint. On all but the first worker it does nothing.

        fleet.save_persistables("checkpoints/latest")

    It holds dense and sparse values, optimizer state, step counts, and the buffers of a
    `distributed_model`. Other workers may train on. The folder's last checkpoint stays whole until
    this one is.
    """
    checkpoint.save(job.if_worker(), dirname)


def load_model(dirname: str | os.PathLike[str], *, strict: bool = True) -> Unmatched:
    """Loads a checkpoint, from any number of servers, wholly or not at all.

        optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters()))
        fleet.load_model("checkpoints/latest")

    Call it on every worker: it is loaded once, and each takes up the values. A worker that is
    restarted or starts late goes on from the live tables. With `strict=False` it loads what matches
    the model, and returns the names that are `missing`, `unexpected` and `mismatched`. The result's
    `by_order` has the parameters that took the values saved under another name.
    """
    return checkpoint.load(job.if_worker(), dirname, strict)


def save_inference_model(
    dirname: str | os.PathLike[str],
    *,
    model: nn.Module | None = None,
    delta: bool = False,
    row_dtype: Literal["float32", "float16", "int8"] = "float32",
) -> None:
    """Writes the weights alone, for `fleetps.load_inference_model`. Only the first worker does.

        fleet.barrier_worker()
        fleet.save_inference_model("exported")

    Args:
        dirname: A folder or a URL.
        model: It is needed only if there is no single one: the `distributed_model`, or else the
            module that holds all the optimizers' parameters.
        delta: Adds only what has changed to the folder's export, for a `fleetps.LiveModel`. That is
            one consistent state, even while others train. Where it must, it writes a new base.
        row_dtype: How the tables' rows are stored.
    """
    if running := job.if_worker():
        export.save(running, locate(dirname), model, bool(delta), row_dtype)


def shrink(
    *,
    max_age: int | None = None,
    min_count: int | None = None,
    tables: _shrink.Tables | None = None,
) -> int:
    """Drops rows of `SparseEmbedding` tables, for every worker, and returns how many.

        if fleet.is_first_worker():
            dropped = fleet.shrink(max_age=100_000)

    Args:
        max_age: Drops a row whose last update was more than so many of its table's steps ago.
        min_count: Drops a row whose id was trained on in fewer steps than this.
        tables: Modules or names. By default, all of this worker's.
    """
    return _shrink.shrink(job.if_worker(), max_age, min_count, tables)


def prefetch(
    batches: Iterable[_Batch], lookups: Callable[[_Batch], _prefetch.Lookups] | None = None
) -> Iterator[_Batch]:
    """Yields the batches, pulling their rows ahead, so that a lookup need not wait.

        for batch in fleet.prefetch(loader):
            optimizer.minimize(loss_of(model, batch))

    It learns from the first batches where in a batch each table's ids are. For ids that it cannot
    find, give `lookups(batch)`, which maps embeddings to a tensor of ids, or a list of tensors.
    The model may look them up in any order or slices. Other ids are pulled when they are needed.
    """
    return _prefetch.prefetch(batches, lookups)


def resumable(loader: Iterable[_Batch]) -> Iterator[_Batch]:
    """Yields one pass of the loader's batches, without those that the tables have seen.

        for epoch in range(epochs):
            for batch in fleet.resumable(loader):
                optimizer.minimize(loss_of(model, batch))

    Each push records how far this worker has come, and checkpoints keep that. After a restart or a
    load, run the loop from its first epoch: finished passes yield nothing, and the next one goes on
    where it was. It uses the loader's `state_dict()` if there is one, and otherwise skips batches.
    """
    return _resumable.resumable(loader)


def stats() -> dict[str, Any]:
    """This worker's messages, bytes and waits for one step, as means over its last 100 steps.

        print(fleet.stats()["pull_wait_s"])

    docs/watching.md explains each key. In a server's process the dict is empty.
    """
    running = job.existing() or job.if_worker()
    return asdict(running.stats.recent()) if running else {}

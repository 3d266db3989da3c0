"""Which job this process is in."""

import multiprocessing
import threading

from torch.utils.data import get_worker_info

from fleetps.cluster import torchrun
from fleetps.cluster.roles import Place, find_place
from fleetps.errors import ConfigurationError
from fleetps.strategy import DistributedStrategy
from fleetps.worker.client import helper_process_error
from fleetps.worker.job import Job, stopped_error

helpers_place: Place | None = None  # What `init` was told in a process that must not join.
_current: Job | None = None
_starting = threading.Lock()


def place() -> Place:
    """Contacts nothing, so a dataset may ask in any process."""
    return _current.place if _current else helpers_place or find_place(None, None)


def in_helper_process() -> bool:
    """In a DataLoader's worker, or while a spawned child imports the script again.

    Such a process must not join: it would do so in its parent's name.
    """
    importing = getattr(multiprocessing.current_process(), "_inheriting", False)
    return importing or get_worker_info() is not None


def existing() -> Job | None:
    """The running job, or the one that last ran."""
    return _current


def start(place: Place, strategy: DistributedStrategy) -> Job:
    global _current
    with _starting:
        if _current is None or _current.stopped:
            if _current and (place.worker_num > 1 or torchrun.is_launcher()):
                raise ConfigurationError(
                    "fleet.init() came after fleet.stop_worker(), but the servers still hold the "
                    "first job's tables. Only a script that runs alone can start a second job: "
                    "launch each one by itself."
                )
            _current = Job(place, strategy)
        elif _current.place != place:
            raise ConfigurationError(
                f"fleet.init() asks for {place}, but this process has begun as {_current.place}. "
                "Call fleet.init() once, before the first lookup or optimizer."
            )
        return _current


def current(strategy: DistributedStrategy | None = None) -> Job:
    """The running job, which starts here if `fleet.init()` was left out."""
    if _current is None:
        if in_helper_process():
            raise helper_process_error()
        timeout_s = (strategy or DistributedStrategy()).timeout_s
        return start(find_place(None, None), DistributedStrategy(timeout_s=timeout_s))
    if _current.stopped:  # Starting afresh by itself would look like tables that lost their rows.
        raise stopped_error()
    return _current

"""The few looks inside fleetps that the tests in `api/` need. Only this file follows a refactor."""

from fleetps.client.client import Client
from fleetps.formats import folder
from fleetps.launch import ranks
from fleetps.server.checkpoints.loading import Loader
from fleetps.training import discovery, job
from fleetps.training.remote_rows import RemoteRows
from fleetps.util import signals

# Places where a test may make something happen, as arguments of `monkeypatch.setattr`.
WAITING_FOR_A_REPLY = Client, "wait"
FETCHING_A_WEIGHT = RemoteRows, "read_changed"
INSTALLING_A_LOAD = Loader, "install"
CHECKING_A_FILE = folder, "check_file"

POSTPONING_HANDLERS = signals.critical  # A wait for a reply runs in this context.


def has_job():
    return job.existing() is not None


def is_running():
    return has_job() and job.is_started()


def forget_job():
    job._job = job.server_strategy = ranks.chosen = None
    discovery.models.clear()


def requests_sent():
    return job.current().client.seq


def unanswered_requests():
    return len(job.current().client._open)


def prefetch_loops():
    return len(job.current().reads.windows)


def vanish():
    """Ends this process's job without a word to the servers, as if it had been killed."""
    job.existing().connection.close(1)


def count_fetched_rows(monkeypatch):
    """Returns a list that gains the size of each piece of rows by which a weight is refreshed."""
    sizes, read_changed = [], RemoteRows.read_changed

    def counting(source, versions):
        for ids, rows in read_changed(source, versions):
            sizes.append(len(ids))
            yield ids, rows

    monkeypatch.setattr(RemoteRows, "read_changed", counting)
    return sizes


def count_written_rows(monkeypatch):
    sizes, write = [], RemoteRows.write

    def counting(source, ids, *arguments):
        sizes.append(len(ids))
        write(source, ids, *arguments)

    monkeypatch.setattr(RemoteRows, "write", counting)
    return sizes

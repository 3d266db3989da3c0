"""A server's threads change no result, down to the last bit."""

import pytest
import torch
from support import exact
from torch import nn, optim

from fleetps import ConfigurationError, CountFilterEntry, SparseEmbedding, TableFullError, fleet


def train(options, steps=4):
    """Returns every weight, and the step at which the server was full."""
    torch.manual_seed(0)
    fleet.init()
    tables = nn.ModuleList(SparseEmbedding(f"t{i}", 32, **each) for i, each in enumerate(options))
    dense, full_at = nn.Parameter(torch.randn(100_001)), None
    optimizer = fleet.distributed_optimizer(optim.Adam([dense, *tables.parameters()]), exact())
    for step in range(steps):
        rows = [table(torch.randint(6000, (3000,))) for table in tables]
        try:
            optimizer.minimize(dense.sin().sum() + torch.cat(rows).exp().sum())
        except TableFullError:
            full_at = full_at or step
    weights = [dense.detach().clone(), *(each for table in tables for each in table.export())]
    fleet.stop_worker()
    return weights, full_at


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ([{}], "1G"),
        ([{}, {"max_rows": 4000}, {"entry": CountFilterEntry(2)}, {}], "1G"),
        ([{}, {}, {}, {}], "8M"),
    ],
    ids=["one table", "several", "full"],
)
def test_three_threads_give_what_one_gives(monkeypatch, options, limit):
    monkeypatch.setenv("FLEETPS_MAX_MEMORY", limit)
    expected, expected_full_at = train(options)
    monkeypatch.setenv("FLEETPS_THREADS", "3")
    found, full_at = train(options)
    assert all(map(torch.equal, found, expected))
    assert full_at == expected_full_at and (full_at is None) == (limit == "1G")


def test_a_standalone_server_starts_as_many_as_its_flag_says(processes):
    def count(*flags):
        processes.serve(1, *flags)
        with open(f"/proc/{processes.started[-1].pid}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("Threads"))

    assert count("--threads", "21") - count() in range(18, 23)  # Others come and go.


@pytest.mark.parametrize("value", ["0", "257", "many"])
def test_a_bad_number_is_refused_by_name(processes, monkeypatch, value):
    server = processes.python("-m", "fleetps", "serve", "--threads", value)
    assert "--threads" in server.finish(succeeds=False)
    monkeypatch.setenv("FLEETPS_THREADS", value)
    with pytest.raises(ConfigurationError, match="FLEETPS_THREADS"):
        fleet.init()
        fleet.init_worker()

"""A server's memory for each row of a large table under Adam."""

import ctr26
import psutil
import torch

import fleetps
from fleetps import fleet

ROWS, ROWS_A_STEP = 10_000_000, 50_000


def run() -> None:
    with ctr26.server() as (endpoint, pid):
        fleet.init(servers=[endpoint])
        table = fleetps.SparseEmbedding("large", ctr26.DIM)
        optimizer = fleet.distributed_optimizer(torch.optim.Adam(table.parameters()))
        for _ in range(ROWS // ROWS_A_STEP):
            optimizer.minimize(table(torch.randint(-(2**63), 2**63 - 1, (ROWS_A_STEP,))).sum())
        rows, resident = table.num_rows(), psutil.Process(pid).memory_info().rss
        fleet.stop_worker()
    print(
        f"\nMemory: {resident / rows:.0f} bytes a row at {rows:,} rows (the whole server process)"
    )

"""The model that simulated workers train. Each step leaves traces that no other step leaves."""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from fleetps import CountFilterEntry
from fleetps.embedding import lookup
from fleetps.training import named_tables
from fleetps.training.remote_rows import RemoteRows

STEPS, ROWS_A_STEP, OWN_ROWS = 6, 6, 4
MOMENTUM, ADMITTED_AT, MAX_ROWS = 0.5, 2, 16
STOCK, OWN, BOUNDED = "optimizer 0, group 0, parameter 1", "table 'own'", "table 'bounded'"


def own_gradient(step):
    """Under momentum, no two orders of these give the same row."""
    return (-1) ** step * (step + 1.0)


class Model:
    """`dense` has a slice on each shard, and a weight in each slice for every worker's step.

    The stock table has rows for every step, and so has the table that evicts. In the table "own",
    each worker trains the same few rows in every step, under admission and momentum.
    """

    def __init__(self, process, workers, shards, has_named_tables):
        self.dense = nn.Parameter(torch.zeros(shards, workers, STEPS))
        rows = torch.zeros(workers * STEPS * ROWS_A_STEP, 1)
        self.table = nn.Embedding.from_pretrained(rows, freeze=False, sparse=True)
        self.ids = torch.arange(len(rows)).view(workers, STEPS, -1)
        groups, self._named = [{"params": [self.dense, self.table.weight]}], has_named_tables
        if has_named_tables:
            self._own = _named(process, "own", entry=CountFilterEntry(ADMITTED_AT))
            self._bounded = _named(process, "bounded", max_rows=MAX_ROWS)
            groups[0]["params"].append(self._bounded.placeholder)
            groups.append({"params": [self._own.placeholder], "momentum": MOMENTUM})
        self.optimizer = torch.optim.SGD(groups, lr=1.0, maximize=True)

    def loss(self, worker, step):
        loss = self.dense[:, worker, step].sum() + self.table(self.ids[worker, step]).sum()
        if self._named:
            own = _look_up(self._own, worker * OWN_ROWS + torch.arange(OWN_ROWS)).sum()
            loss = loss + own * own_gradient(step)
            loss = loss + _look_up(self._bounded, self.ids[worker, step]).sum()
        return loss


def _named(process, name, **bounds):
    """Workers are threads here, so each one's table is registered under a name of its own."""
    spec, key = named_tables.make_spec(name, 1, **bounds), f"table {name!r}"
    source = RemoteRows(key, spec, lambda: None)
    table = named_tables.NamedTable(key, key, source, nn.Parameter(torch.empty(0, 1)))
    named_tables._tables[f"{name} of {id(process)}"] = table
    return table


def _look_up(table, ids):
    return lookup.embed(table, table.source.fetch(ids, False), ids, None, False)


def own_row_in_torch(scales):
    """What plain torch makes of an own row, if each step's gradient is scaled so."""
    row = nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([row], lr=1.0, momentum=MOMENTUM, maximize=True)
    for step in range(ADMITTED_AT - 1, STEPS):
        row.grad = torch.tensor(own_gradient(step) * float(scales[step]))
        optimizer.step()
    return row.item()


class Rows(NamedTuple):
    ids: np.ndarray
    usage: np.ndarray
    values: np.ndarray

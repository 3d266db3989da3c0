"""DeepCTR-Torch's models, under their own `fit`. The metric is AUC."""

import threading
from unittest import mock

import numpy as np
import torch
from runs import HISTORY, movielens

# Importing the library starts a thread that asks the internet for a newer release.
with mock.patch.object(threading.Thread, "start"):
    from deepctr_torch.callbacks import Callback, ModelCheckpoint
    from deepctr_torch.inputs import SparseFeat, VarLenSparseFeat
    from deepctr_torch.models import DIN, WDL, DeepFM

BATCH, DIM = 512, 8


def ids(data):
    names = "user", "age", "occupation", "item", "release_year"
    return [SparseFeat(name, int(data[name].max()) + 1, DIM) for name in names]


def history(data):
    items = SparseFeat("hist_item", int(data["item"].max()) + 1, DIM, embedding_name="item")
    return [VarLenSparseFeat(items, HISTORY, length_name="hist_length")]


MODELS = {
    "DeepFM": lambda data: DeepFM(ids(data), ids(data)),
    "WDL": lambda data: WDL(ids(data), ids(data), l2_reg_linear=0, l2_reg_embedding=0),
    "DIN": lambda data: DIN(ids(data) + history(data), ["item"]),
}


class Evaluate(Callback):
    """`fit` has no hook between an epoch and its own evaluation, so this one evaluates."""

    def __init__(self, run, x, y):
        super().__init__()
        self.run, self.x, self.y = run, x, y

    def on_epoch_end(self, epoch, logs):
        self.run.barrier()
        self.run.losses.append(logs["loss"])
        self.run.metrics.append(self.model.evaluate(self.x, self.y, 4096)["auc"])
        self.run.barrier()


def train(name, run):
    data = movielens()
    model = MODELS[name](data)
    parameters = model.parameters()
    optimizer = torch.optim.SGD(parameters, 1e-3) if run.uses_sgd else torch.optim.Adam(parameters)
    model.compile(run.wrap(model, optimizer), "binary_crossentropy", ["auc"])

    def columns(rows):
        return {name: data[name][rows] for name in model.feature_index}, data["label"][rows]

    batches, valid = run.split(len(data["label"]), BATCH)
    callbacks = [Evaluate(run, *columns(valid))]
    x, y = columns(np.concatenate(batches))
    model.fit(x, y, len(batches[0]), epochs=3, verbose=0, shuffle=False, callbacks=callbacks)
    if run.is_short:  # The callback pickles the whole model, which holds its optimizer.
        (saving := ModelCheckpoint("model.pt")).set_model(model)
        saving.on_epoch_end(0)
        run.metrics.append(torch.load("model.pt").evaluate(*columns(valid))["auc"])

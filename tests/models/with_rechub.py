"""torch-rechub's models, under its three trainers. The metric is AUC."""

import numpy as np
import torch
from runs import criteo, movielens
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.models.matching import DSSM
from torch_rechub.models.multi_task import MMOE
from torch_rechub.models.ranking import DCN, DIN, DeepFM
from torch_rechub.trainers import CTRTrainer, MatchTrainer, MTLTrainer

BATCH, DIM = 512, 16
USER, ITEM = ("user", "age", "occupation"), ("item", "release_year")
SGD = {"optimizer_fn": torch.optim.SGD, "optimizer_params": {"lr": 0.01}}


def ids(data, *names):
    return [SparseFeature(name, int(data[name].max()) + 1, DIM) for name in names]


def history(data, pooling):
    size = int(data["item"].max()) + 1
    return [SequenceFeature("hist_item", size, DIM, pooling, shared_with="item")]


def mlp():
    return {"dims": [64, 32]}


def deepfm_on_criteo(data):
    sparse = ids(data, *(name for name in data if name.startswith("id")))
    dense = [DenseFeature(name) for name in data if name.startswith("count")]
    return DeepFM(dense + sparse, sparse, mlp())


MODELS = {
    "DeepFM": lambda d: DeepFM(both := ids(d, *USER, *ITEM), both, mlp()),
    "DeepFM-Criteo": deepfm_on_criteo,
    "DCN": lambda d: DCN(ids(d, *USER, *ITEM), 2, mlp()),
    "DIN": lambda d: DIN(
        ids(d, *USER), history(d, "concat"), ids(d, "item"), mlp(), {"dims": [16]}
    ),
    "DSSM": lambda d: DSSM(ids(d, *USER) + history(d, "mean"), ids(d, *ITEM), mlp(), mlp()),
    "MMOE": lambda d: MMOE(ids(d, *USER, *ITEM), 2 * ["classification"], 3, mlp(), [mlp(), mlp()]),
}


class Epochs(list):
    """The workers wait for each other before each epoch and before its evaluation."""

    def __init__(self, batches, run):
        super().__init__(batches)
        self.run = run

    def __iter__(self):
        self.run.barrier()
        yield from super().__iter__()
        self.run.barrier()


class Logger:
    def __init__(self, run):
        self.run = run

    def log_metrics(self, metrics, step):
        self.run.losses += [value for name, value in metrics.items() if name.endswith("loss")]
        self.run.metrics += [value for name, value in metrics.items() if name.startswith("val/")]

    def log_hyperparams(self, values):
        pass

    def finish(self):
        pass


def train(name, run):
    data = criteo() if name.endswith("Criteo") else movielens()
    model, labels = MODELS[name](data), data["label"]
    options = {"n_epoch": 3, "model_logger": Logger(run)} | (SGD if run.uses_sgd else {})
    if name == "MMOE":
        trainer = MTLTrainer(model, 2 * ["classification"], **options)
        labels = np.stack([labels, data["is_best"]], 1)
    else:
        trainer = (MatchTrainer if name == "DSSM" else CTRTrainer)(model, **options)
    trainer.optimizer = run.wrap(model, trainer.optimizer)

    def batch(rows):
        return {k: torch.tensor(v[rows]) for k, v in data.items()}, torch.tensor(labels[rows])

    batches, valid = run.split(len(labels), BATCH)
    trainer.fit(Epochs(map(batch, batches), run), [batch(valid)])

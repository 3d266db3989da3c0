"""RecBole's models, under its `Trainer`. The metric is recall@10 over all items, or AUC."""

import copy
import functools
import sys
from unittest import mock

from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.trainer import Trainer
from recbole.utils import get_model, init_seed
from runs import HISTORY

SETTINGS = {
    "gpu_id": "",
    "show_progress": False,
    "eval_batch_size": 200_000,
    "metric_decimal_place": 6,
    "valid_metric": "Recall@10",
}
NEXT_ITEM = {"train_neg_sample_args": None, "MAX_ITEM_LIST_LENGTH": HISTORY}
# Recall moves by more than 2% with another seed of dropout, and under a lazy rule. Adagrad is not
# lazy. Nor is Adam on the item tables of the other models, which get dense gradients.
ADAGRAD = {"learner": "adagrad", "learning_rate": 0.05, "epochs": 6, "eval_step": 2}
SMALL = {"epochs": 2, "hidden_size": 32, "dropout_prob": 0.0}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attn_dropout_prob": 0.0}
MODELS = {
    "BPR": ADAGRAD,
    "LightGCN": {"epochs": 3},
    "SASRec": NEXT_ITEM | SMALL | NO_DROPOUT | {"n_layers": 1, "inner_size": 64},
    "GRU4Rec": NEXT_ITEM | SMALL | {"embedding_size": 32},
    "DeepFM": {"valid_metric": "AUC", "epochs": 3},
}
SHORT = {
    "epochs": 2,
    "eval_step": 1,
    "learner": "adam",
    "learning_rate": 1e-3,
    "train_batch_size": 256,
    "val_interval": {"timestamp": "[0,874790000]"},  # The first day's ratings.
}
SGD = {"learner": "sgd", "learning_rate": 0.5}


class Worker(Trainer):
    def __init__(self, config, model, run):
        super().__init__(config, model)
        self.run, self.optimizer = run, run.wrap(model, self.optimizer)

    def _train_epoch(self, train_data, *args, **kwargs):
        self.run.barrier()
        loss = super()._train_epoch(self.run.share(list(train_data)), *args, **kwargs)
        self.run.barrier()
        return loss


def configure(name, **settings):
    with mock.patch.object(sys, "argv", sys.argv[:1]):  # RecBole reads the command line.
        return Config(name, "ml-100k", config_dict=SETTINGS | MODELS[name] | settings)


@functools.cache
def dataset(name, is_short):
    return create_dataset(configure(name, **SHORT if is_short else {}))


def train(name, run):
    config = configure(name, **(SHORT if run.is_short else {}) | (SGD if run.uses_sgd else {}))
    data = copy.deepcopy(dataset(name, run.is_short))
    init_seed(config["seed"], reproducibility=False)
    train_data, valid_data, test_data = data_preparation(config, data)
    train_data.generator.manual_seed(0)
    trainer = Worker(config, get_model(name)(config, train_data._dataset), run)
    trainer.fit(
        train_data,
        valid_data,
        verbose=False,
        saved=run.is_short,
        callback_fn=lambda epoch, score: run.metrics.append(float(score)),
    )
    run.losses += trainer.train_loss_dict.values()
    if run.is_short:  # This loads the best epoch's checkpoint into the wrapped model.
        run.metrics += map(float, trainer.evaluate(test_data).values())

"""Small language models of transformers, under its `Trainer`. The metric is the validation loss.

A token is a film, and a text is a run of one user's ratings in time order.
"""

import functools

import numpy as np
import torch
import transformers
from runs import movielens

BATCH, LENGTH, VOCABULARY = 32, 16, 1683
SIZES = {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": LENGTH,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
MODELS = {
    "GPT2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES)),
    "Llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, intermediate_size=64)
    ),
}


class Barriers(transformers.TrainerCallback):
    def __init__(self, run):
        self.run = run

    def on_epoch_begin(self, *args, **kwargs):
        self.run.barrier()

    on_epoch_end = on_epoch_begin


def texts(is_short):
    data = movielens()
    users = np.split(data["item"], np.flatnonzero(np.diff(data["user"])) + 1)
    cut = np.concatenate([items[len(items) % LENGTH :].reshape(-1, LENGTH) for items in users])
    chosen = np.random.default_rng(0).permutation(cut)[: 5 * BATCH * (1 if is_short else 30)]
    examples = [{"input_ids": text, "labels": text} for text in torch.tensor(chosen)]
    return examples[len(chosen) // 5 :], examples[: len(chosen) // 5]


def train(name, run):
    model = MODELS[name]()
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (name == "GPT2")
    # The trainer deals the batches to the workers in turn.
    arguments = transformers.TrainingArguments(
        "trained",
        use_cpu=True,
        num_train_epochs=3,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=4 * BATCH,
        optim="sgd" if run.uses_sgd else "adamw_torch",
        learning_rate=0.1 if run.uses_sgd else 1e-3,
        average_tokens_across_devices=False,
        data_seed=0,
        eval_strategy="epoch",
        logging_strategy="epoch",
        save_strategy="epoch" if run.is_short else "no",
        load_best_model_at_end=run.is_short,
        disable_tqdm=True,
    )
    train_set, valid_set = texts(run.is_short)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=train_set, eval_dataset=valid_set, callbacks=[Barriers(run)]
    )
    trainer.optimizer = run.wrap(model, trainer.create_optimizer())
    accelerator = trainer.accelerator
    accelerator.prepare_model = functools.partial(accelerator.prepare_model, evaluation_mode=True)
    trainer.train()
    run.losses += [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    run.metrics += [each["eval_loss"] for each in trainer.state.log_history if "eval_loss" in each]

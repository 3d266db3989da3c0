"""Trains a translation Transformer, in one process or on parameter servers.

FLEETPS_SERVERS=2 torchrun --nproc-per-node 4 -- examples/transformer_nist/train.py \
    --src_vocab_fpath cn.dict --trg_vocab_fpath en.dict --special_token _GO _EOS _UNK \
    --train_file_pattern 'train_data/part-*' --local False --sync False preset small
"""

import argparse
import dataclasses
from collections.abc import Callable
from pathlib import Path

import torch
from batching import Batcher
from corpus import Corpus, Vocabularies, Vocabulary, read_corpus
from settings import (
    InputError,
    ModelSettings,
    TrainSettings,
    boolean,
    make_parser,
    parse_pairs,
    pick,
    positive,
    run,
    say,
)
from storage import Saved
from team import Fleet, Solo, choose_device, make_strategy
from trainer import Trainer
from transformer import Transformer

from fleetps import ConfigurationError, fleet


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__.splitlines()[0], ModelSettings, TrainSettings)
    add = parser.add_argument
    add("--src_vocab_fpath", type=Path, required=True)
    add("--trg_vocab_fpath", type=Path, required=True)
    add("--train_file_pattern", required=True, help="a path, or a glob in quotes")
    add("--val_file_pattern")
    add("--use_token_batch", type=boolean, default=True, help="whether --batch_size counts tokens")
    add("--batch_size", type=positive, default=2048, help="on each trainer")
    add("--sort_type", choices=["pool", "global", "none"], default="pool")
    add("--shuffle", type=boolean, default=True, help="whether to shuffle the lines")
    add("--shuffle_batch", type=boolean, default=True, help="whether to shuffle the batches")
    add("--local", type=boolean, default=True, help="True is one process in plain torch")
    add("--sync", type=boolean, default=True, help="False is async, or geo with k_steps")
    add("--pass_num", type=positive, default=30)
    add("--iterations", type=positive, help="the most batches that a trainer takes in a pass")
    parser.set_defaults(special_token=["<s>", "<e>", "<unk>"])
    return parser.parse_intermixed_args()


def settle_sharing(
    settings: ModelSettings, vocabularies: Vocabularies, notify: Callable[[str], None]
) -> ModelSettings:
    source, target = map(len, vocabularies)
    if source != target and settings.weight_sharing is not False:
        sizes = f"the vocabularies have {source} and {target} tokens"
        if settings.weight_sharing:
            raise InputError(f"weight_sharing True needs equal sizes, but {sizes}.")
        notify(f"weight sharing is off: {sizes}")
    shares = source == target and settings.weight_sharing is not False
    return dataclasses.replace(settings, weight_sharing=shares)


def train(
    args: argparse.Namespace, model_settings: ModelSettings, settings: TrainSettings, team: Solo
) -> None:
    notify = say if team.index == 0 else lambda _: None
    if (settings.slow_trainer or 0) >= team.size:
        raise InputError(f"slow_trainer must be below {team.size}, the number of trainers.")
    device = choose_device(args.device, team.index)
    paths = (args.src_vocab_fpath, args.trg_vocab_fpath)
    vocabularies = Vocabularies(*(Vocabulary.read(path, args.special_token) for path in paths))
    model_settings = settle_sharing(model_settings, vocabularies, notify)

    checkpoint = Saved(Path(settings.ckpt_path)) if settings.ckpt_path else None
    if checkpoint:
        checkpoint.require_settings(dataclasses.asdict(model_settings))
        for side, vocabulary in vocabularies._asdict().items():
            checkpoint.require_vocabulary(side, vocabulary)
        notify(f"{checkpoint.path} has {checkpoint.progress.passes} of {args.pass_num} passes done")

    def read(pattern: str, index: int, trainers: int) -> Corpus:
        corpus = read_corpus(pattern, vocabularies, model_settings.max_length, index, trainers)
        notify(corpus.summary)
        return corpus

    share = team.index, team.size
    val_set = read(args.val_file_pattern, *share) if args.val_file_pattern else None
    share = (0, 1) if team.shares_queue else share
    train_set = read(args.train_file_pattern, *share)
    if team.index == 0:
        for folder in (settings.model_dir, settings.ckpt_dir):
            Path(folder).mkdir(parents=True, exist_ok=True)

    torch.manual_seed(settings.seed)
    model = Transformer(model_settings, *map(len, vocabularies)).to(device)
    notify(f"{sum(parameter.numel() for parameter in model.parameters()):,} parameters on {device}")
    batcher = Batcher(**pick(Batcher, vars(args)), seed=(settings.seed, share[0]))
    trainer = Trainer(model, vocabularies, settings, team, checkpoint)
    trainer.fit(train_set, val_set, batcher, args.pass_num, args.iterations)
    team.stop()


def main() -> None:
    args = parse_arguments()
    values = parse_pairs(args.pairs, ModelSettings, TrainSettings)
    model_settings = ModelSettings(**pick(ModelSettings, values))
    settings = TrainSettings(**pick(TrainSettings, values))
    if args.local:
        if fleet.worker_num() > 1 or fleet.is_server():
            raise InputError("--local True is one process, but this is a job. Add --local False.")
        train(args, model_settings, settings, Solo())
        return
    try:
        strategy = make_strategy(args.sync, settings)
        fleet.init(strategy=strategy)
    except ConfigurationError as error:
        raise InputError(error) from None
    if fleet.is_server():  # Only under Paddle's variables; otherwise servers run by themselves.
        fleet.init_server()
        fleet.run_server()
    else:
        train(args, model_settings, settings, Fleet(strategy))


if __name__ == "__main__":
    run(main)

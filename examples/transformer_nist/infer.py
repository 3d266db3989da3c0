"""Translates files with a trained model, and scores the result if they have references.

python examples/transformer_nist/infer.py --test_file_pattern 'test_data/part-*' \
    model_path trained_models/pass_29.safetensors > translations.txt
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from beam import beam_search
from corpus import Sentences, Vocabularies, Vocabulary, find_files, read_lines
from sacrebleu.metrics import BLEU
from settings import (
    DecodeSettings,
    InputError,
    ModelSettings,
    make_parser,
    parse_pairs,
    pick,
    positive,
    run,
)
from storage import Saved
from team import choose_device
from transformer import Transformer


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__.splitlines()[0], DecodeSettings)
    add = parser.add_argument
    add("--test_file_pattern", required=True, help="a path, or a glob in quotes")
    add("--src_vocab_fpath", type=Path, help="checked against the one in the model's file")
    add("--trg_vocab_fpath", type=Path, help="likewise")
    add("--batch_size", type=positive, default=50, help="in sentences")
    return parser.parse_intermixed_args()


def read_test(pattern: str, vocabulary: Vocabulary) -> tuple[Sentences, list[list[str]]]:
    """Each line's source, and its references. None is dropped, so the output lines up."""
    sources, references = Sentences(vocabulary), []
    for path in find_files(pattern):
        lines = [[side.split() for side in line.split("\t")] for _, line in read_lines(path)]
        if not any(source for source, *_ in lines):
            raise InputError(f"{path} has no line with a source sentence.")
        for source, *others in lines:
            sources.append(source)
            references.append([" ".join(tokens) for tokens in others if tokens])
    return sources, references


def translate(
    model: Transformer,
    sources: Sentences,
    vocabularies: Vocabularies,
    settings: DecodeSettings,
    args: argparse.Namespace,
) -> Iterator[list[str]]:
    """Each source's best translations, in input order. A pool is decoded in order of length."""
    device, target, lengths = (
        next(model.parameters()).device,
        vocabularies.target,
        sources.lengths(),
    )
    for first in range(0, len(sources), args.pool_size):
        order = first + lengths[first : first + args.pool_size].argsort(kind="stable")
        found = {}
        for rows in np.split(order, range(args.batch_size, len(order), args.batch_size)):
            source, mask = (part.to(device) for part in sources.pad(rows))
            beams = beam_search(model, source, mask, target.start, target.end, settings)
            found.update(zip(rows.tolist(), beams, strict=True))
        for row in sorted(found):
            yield [target.decode(hypothesis.ids) for hypothesis in found[row]]


def describe_bleu(translations: list[str], references: list[list[str]]) -> str:
    scored = [row for row, given in enumerate(references) if given]
    streams = [
        [references[row][column] if column < len(references[row]) else None for row in scored]
        for column in range(max(map(len, references)))
    ]
    bleu = BLEU(tokenize="none", force=True)  # The files are tokenised already.
    score = bleu.corpus_score([translations[row] for row in scored], streams)
    return f"{score} on {len(scored)} of {len(references)} lines, {bleu.get_signature()}"


def main() -> None:
    args = parse_arguments()
    values = parse_pairs(args.pairs, DecodeSettings, ModelSettings)
    settings = DecodeSettings(**pick(DecodeSettings, values))
    if not settings.model_path:
        raise InputError("name a model: model_path trained_models/pass_0.safetensors, say.")
    if settings.n_best > settings.beam_size:
        raise InputError(f"n_best {settings.n_best} is more than beam_size {settings.beam_size}.")
    device = choose_device(args.device)

    # The file has all of these. A command line that gives them too must agree with it.
    saved = Saved(Path(settings.model_path))
    saved.require_settings(pick(ModelSettings, values))
    special = saved.vocabularies.source.special
    if args.special_token not in (None, special):
        raise InputError(f"{saved.path} was trained with --special_token {' '.join(special)}.")
    for side, path in (("source", args.src_vocab_fpath), ("target", args.trg_vocab_fpath)):
        if path:
            saved.require_vocabulary(side, Vocabulary.read(path, special))

    sources, references = read_test(args.test_file_pattern, saved.vocabularies.source)
    model = Transformer(saved.settings, *map(len, saved.vocabularies))
    saved.load_weights(model)
    sys.stdout.reconfigure(encoding="utf-8")  # As the files are, whatever the locale.
    best = []
    for lines in translate(model.to(device).eval(), sources, saved.vocabularies, settings, args):
        print(*lines, sep="\n")
        best.append(lines[0])
    if any(references):
        sys.stdout.flush()
        print(describe_bleu(best, references), file=sys.stderr)


if __name__ == "__main__":
    run(main)

"""Turns a tab-separated parallel text into vocabularies and part-* files.

python examples/transformer_nist/prepare.py cmn.txt --out tatoeba
"""

import argparse
import random
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from corpus import describe_dropped, read_lines
from settings import InputError, positive, run

Pair = tuple[str, str]  # The source and the target, with spaces between their tokens.

HAN = r"\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# A word or an ending such as 's; or else one character, which is how Chinese is cut.
TOKEN = re.compile(rf"(?:(?<=[^\W{HAN}])')?[^\W{HAN}]+|\S")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, help="a file such as Tatoeba's cmn.txt")
    add("--out", type=Path, required=True, help="the folder to write")
    add("--columns", type=positive, nargs=2, default=[2, 1], help="the source's and the target's")
    add("--names", nargs=2, default=["cn", "en"], help="of the two vocabularies")
    add("--special_token", nargs=3, default=["_GO", "_EOS", "_UNK"], help="start, end, unknown")
    add("--min_count", type=positive, default=2, help="rarer tokens are unknown")
    add("--vocab_size", type=positive, help="cut or pad the vocabularies to this, as NAME_N.dict")
    add("--val_lines", type=int, default=1000, help="for val_data; 0 leaves it out")
    add("--test_lines", type=int, default=1000, help="for test_data; 0 leaves it out")
    add("--parts", type=positive, default=4, help="files in train_data")
    add("--seed", type=int, default=0, help="of the split")
    args = parser.parse_args()
    if min(args.val_lines, args.test_lines) < 0:
        parser.error("--val_lines and --test_lines cannot be negative")
    if args.vocab_size and args.vocab_size <= 3:
        parser.error("--vocab_size must leave room beside the three special tokens")
    for flag in ("columns", "names", "special_token"):
        if len(set(vars(args)[flag])) < len(vars(args)[flag]):
            parser.error(f"the values of --{flag} must differ")
    return args


def tokenise(sentence: str) -> str:
    text = unicodedata.normalize("NFKC", sentence).lower()
    return " ".join(TOKEN.findall(text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")))


def read_pairs(path: Path, columns: list[int]) -> list[Pair]:
    pairs: dict[Pair, None] = {}
    dropped = Counter[str]()
    for _, line in read_lines(path):
        fields = line.split("\t")
        if len(fields) < max(columns):
            dropped[f"with fewer than {max(columns)} tab-separated columns"] += 1
            continue
        source, target = (tokenise(fields[column - 1]) for column in columns)
        if not (source and target):
            dropped["with an empty side"] += 1
        elif (source, target) in pairs:
            dropped["repeated"] += 1
        else:
            pairs[source, target] = None
    if not pairs:
        cause = describe_dropped(dropped) if dropped else "it is empty"
        raise InputError(f"{path} has no usable line: {cause}.")
    print(f"{path}: {len(pairs)} pairs, {describe_dropped(dropped)}")
    return list(pairs)


def group_related(pairs: list[Pair]) -> list[list[Pair]]:
    """Groups the pairs that a chain of shared sentences links, ignoring punctuation."""
    parents: dict[str, str] = {}

    def root(sentence: str) -> str:
        key = re.sub(r"\W", "", sentence)
        while parents.setdefault(key, key) != key:
            parents[key] = parents[parents[key]]
            key = parents[key]
        return key

    for source, target in pairs:
        parents[root(source)] = root(target)
    groups: dict[str, list[Pair]] = {}
    for pair in pairs:
        groups.setdefault(root(pair[0]), []).append(pair)
    return list(groups.values())


def split(pairs: list[Pair], held_out: dict[str, int], seed: int) -> dict[str, list[Pair]]:
    """Fills each held-out set with whole groups, up to its size. The rest is `train`."""
    rng, groups = random.Random(seed), group_related(pairs)
    rng.shuffle(groups)
    sets: dict[str, list[Pair]] = {name: [] for name, size in held_out.items() if size}
    train: list[Pair] = []
    for group in groups:
        with_room = (sets[name] for name in sets if len(sets[name]) + len(group) <= held_out[name])
        next(with_room, train).extend(group)
    rng.shuffle(train)
    sets["train"] = train
    if empty := [name for name in sets if not sets[name]]:
        raise InputError(
            f"{len(pairs)} pairs in {len(groups)} groups leave none for {empty[-1]}_data. "
            "Change --val_lines and --test_lines."
        )
    return sets


def make_vocabulary(
    sentences: Iterable[str], special: list[str], min_count: int, size: int | None
) -> list[str]:
    counts = Counter(token for sentence in sentences for token in sentence.split())
    common = (token for token, count in counts.most_common() if count >= min_count)
    tokens = list(dict.fromkeys([*special, *common]))[:size]
    return tokens + [f"_UNUSED{index}" for index in range(len(tokens), size or 0)]


def main() -> None:
    args = parse_arguments()
    pairs = read_pairs(args.text, args.columns)
    sets = split(pairs, {"test": args.test_lines, "val": args.val_lines}, args.seed)
    files: dict[Path, list[str]] = {}
    for side, name in enumerate(args.names):
        path = args.out / (f"{name}_{args.vocab_size}.dict" if args.vocab_size else f"{name}.dict")
        sentences = (pair[side] for pair in sets["train"])
        files[path] = make_vocabulary(
            sentences, args.special_token, args.min_count, args.vocab_size
        )
    for name, members in sets.items():
        parts = min(args.parts, len(members)) if name == "train" else 1
        for part in range(parts):
            path = args.out / f"{name}_data" / f"part-{part:05}"
            files[path] = ["\t".join(pair) for pair in members[part::parts]]
    if stale := sorted(set(args.out.glob("*_data/part-*")) - files.keys()):
        raise InputError(f"{stale[0]} is from another split. Remove it, or choose another --out.")
    for path, lines in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        print(f"{path}: {len(lines)} lines")


if __name__ == "__main__":
    run(main)

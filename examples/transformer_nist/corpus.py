"""Reads vocabularies, and files of `source TAB target` lines."""

import glob
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from settings import InputError
from torch import Tensor


def find_files(pattern: str) -> list[Path]:
    names = [pattern] if Path(pattern).is_file() else sorted(glob.glob(pattern))
    if not (paths := [Path(name) for name in names if Path(name).is_file()]):
        raise InputError(f"no file matches {pattern!r}, seen from {Path.cwd()}.")
    return paths


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    try:
        with path.open(encoding="utf-8") as file:
            for number, line in enumerate(file, 1):
                line = line.lstrip("\ufeff").rstrip("\n")  # Joined files have a BOM further down.
                if line.strip(" \t"):  # A vocabulary may have a wide space as a token.
                    yield number, line
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text: {error}") from None


class Vocabulary:
    """A token's id is its place in `tokens`."""

    def __init__(self, tokens: list[str], special: Sequence[str]) -> None:
        self.tokens, self.special = tokens, list(special)
        self._ids = {token: index for index, token in enumerate(tokens)}
        self.start, self.end, self.unknown = (self._ids[token] for token in special)

    @classmethod
    def read(cls, path: Path, special: Sequence[str]) -> "Vocabulary":
        if len(set(special)) != 3:
            raise InputError(f"--special_token needs three different tokens: {' '.join(special)}")
        tokens = []
        for number, line in read_lines(path):
            if len(line.split()) > 1:
                raise InputError(f"{path}, line {number}: {line!r} is more than one token.")
            tokens.append(line.strip())
        if missing := [token for token in special if token not in tokens]:
            raise InputError(
                f"{path} lacks the special token {missing[0]!r}; it begins with {tokens[:3]}. "
                "Name its start, end and unknown tokens with --special_token."
            )
        return cls(tokens, special)

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, tokens: list[str]) -> list[int]:
        """The ids, and then the end token's."""
        return [*(self._ids.get(token, self.unknown) for token in tokens), self.end]

    def decode(self, ids: list[int]) -> str:
        return " ".join(self.tokens[index] for index in ids)


class Vocabularies(NamedTuple):
    source: Vocabulary
    target: Vocabulary


class Sentences:
    """Sentences end to end in one array, at four bytes a token."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._ids, self._bounds = array("i"), array("q", [0])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def append(self, tokens: list[str]) -> None:
        self._ids.extend(self.vocabulary.encode(tokens))
        self._bounds.append(len(self._ids))

    def lengths(self) -> np.ndarray:
        return np.diff(self._bounds)

    def unknown_share(self) -> float:
        unknown = np.count_nonzero(np.asarray(self._ids) == self.vocabulary.unknown)
        return unknown / max(1, len(self._ids) - len(self))

    def pad(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """The rows' ids, padded with their end token, and a mask that is False on the padding."""
        bounds = np.asarray(self._bounds)
        first, last = bounds[rows, None], bounds[rows + 1, None] - 1
        places = first + np.arange((last - first).max() + 1)
        ids = np.asarray(self._ids)[np.minimum(places, last)]
        return torch.from_numpy(ids).long(), torch.from_numpy(places <= last)


class Corpus(NamedTuple):
    source: Sentences
    target: Sentences
    summary: str  # Its line counts are of all the files, not of this trainer's share.


def read_corpus(
    pattern: str, vocabularies: Vocabularies, max_length: int, index: int = 0, trainers: int = 1
) -> Corpus:
    """Trainer `index`'s share of the usable lines, which are dealt out one at a time.

    Every trainer checks every line, so all of them stop on the same error.
    """
    source, target = map(Sentences, vocabularies)
    usable, dropped = 0, Counter[str]()
    for path in find_files(pattern):
        usable_before, dropped_here = usable, Counter[str]()
        for _, line in read_lines(path):
            sides = [side.split() for side in line.split("\t")]
            if fault := _fault(sides, max_length):
                dropped_here[fault] += 1
                continue
            if usable % trainers == index:
                source.append(sides[0])
                target.append(sides[1])
            usable += 1
        if usable == usable_before:
            cause = describe_dropped(dropped_here) if dropped_here else "it is empty"
            raise InputError(f"{path} has no usable `source TAB target` line: {cause}.")
        dropped += dropped_here
    unknown = f"{source.unknown_share():.1%} of source and {target.unknown_share():.1%} of target"
    summary = f"{pattern}: {usable} pairs, {describe_dropped(dropped)}; {unknown} tokens unknown"
    return Corpus(source, target, summary)


def _fault(sides: list[list[str]], max_length: int) -> str | None:
    if len(sides) == 1:
        return "with no tab"
    if any(sides[2:]):
        return "with more than two columns"
    if not (sides[0] and sides[1]):
        return "with an empty side"
    if max(len(sides[0]), len(sides[1])) + 1 > max_length:
        return f"over max_length {max_length}"
    return None


def describe_dropped(dropped: Counter[str]) -> str:
    causes = ", ".join(f"{count} {cause}" for cause, count in dropped.most_common())
    return f"{dropped.total()} dropped ({causes})" if dropped else "0 dropped"

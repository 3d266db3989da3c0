"""The settings that trailing `key value` pairs override, and what the command lines share."""

import argparse
import dataclasses
import difflib
import math
import sys
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


class InputError(Exception):
    """A flag, setting or file that cannot be used. The message names the cause."""


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    n_layer: int = 6
    d_model: int = 512
    d_inner_hid: int = 2048
    n_head: int = 8
    d_key: int = 64
    d_value: int = 64
    dropout: float = 0.1
    max_length: int = 256
    weight_sharing: bool | None = None  # None: share if the vocabularies are of one size.


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    learning_rate: float = 1.0
    warmup_steps: int = 4000
    beta1: float = 0.9
    beta2: float = 0.98
    eps: float = 1e-9
    label_smooth_eps: float = 0.1
    model_dir: str = "trained_models"
    ckpt_dir: str = "trained_ckpts"
    ckpt_path: str | None = None
    seed: int = 0
    log_every: int = 1
    k_steps: int = 0
    max_pending: int = 0  # 1 would double the staleness, which this model does not bear.
    max_staleness: int | None = None
    lookahead: bool | None = None
    slow_trainer: int | None = None
    slow_factor: float = 4.0


@dataclass(frozen=True, kw_only=True)
class DecodeSettings:
    model_path: str | None = None
    beam_size: int = 5
    max_out_len: int = 256
    n_best: int = 1
    length_penalty: float = 1.0


PRESETS: dict[str, dict[str, Any]] = {
    "base": {},
    "small": {
        "n_layer": 2,
        "d_model": 128,
        "d_inner_hid": 512,
        "n_head": 4,
        "d_key": 32,
        "d_value": 32,
        "learning_rate": 0.55,
        "warmup_steps": 600,
        "log_every": 100,
    },
}

# The range of a number, from the first bound to just below the second. Any other is positive.
_RANGES = {
    **dict.fromkeys(["dropout", "beta1", "beta2", "label_smooth_eps"], (0, 1)),
    **dict.fromkeys(["k_steps", "max_pending", "max_staleness", "slow_trainer"], (0, math.inf)),
    "length_penalty": (0, math.inf),
    "seed": (0, 2**32),
    "slow_factor": (1, math.inf),
}


def parse_pairs(words: list[str], *groups: type) -> dict[str, Any]:
    """The values that the pairs give to the groups' fields, over those of any `preset`."""
    types = {"preset": str}
    for group in groups:
        for name, hint in typing.get_type_hints(group).items():
            types[name] = (typing.get_args(hint) or [hint])[0]
    given = {}
    for index in range(0, len(words), 2):
        key = words[index]
        if key not in types:
            (nearest,) = difflib.get_close_matches(key, types, n=1, cutoff=0)
            raise InputError(f"there is no setting {key!r}. The nearest is {nearest!r}.")
        if index + 1 == len(words):
            raise InputError(f"the setting {key} has no value.")
        given[key] = _parse_value(key, words[index + 1], types[key])
    preset = given.pop("preset", "base")
    if preset not in PRESETS:
        raise InputError(f"there is no preset {preset!r}. Choose {' or '.join(PRESETS)}.")
    return PRESETS[preset] | given


def _parse_value(key: str, word: str, kind: type) -> Any:
    try:
        value = boolean(word) if kind is bool else kind(word)
    except (ValueError, argparse.ArgumentTypeError):
        wanted = {bool: "True or False", int: "a whole number", float: "a number"}[kind]
        raise InputError(f"{key} must be {wanted}, not {word!r}.") from None
    if kind in (int, float):
        low, high = _RANGES.get(key, (math.ulp(0), math.inf))
        if not low <= value < high:
            wanted = f"at least {low}" if key in _RANGES else "positive"
            wanted += f" and below {high}" if high < math.inf else ""
            raise InputError(f"{key} must be {wanted}, not {word}.")
    return value


def pick(group: type, values: dict[str, Any]) -> dict[str, Any]:
    return {f.name: values[f.name] for f in dataclasses.fields(group) if f.name in values}


def boolean(word: str) -> bool:
    if word.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"must be True or False, not {word!r}")
    return word.lower() == "true"


def positive(word: str) -> int:
    if not word.isdecimal() or int(word) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, not {word!r}")
    return int(word)


def make_parser(description: str, *groups: type) -> argparse.ArgumentParser:
    """A parser with the flags that training and decoding share, and the groups' pairs."""
    defaults = [f"{f.name} {f.default}" for group in groups for f in dataclasses.fields(group)]
    parser = argparse.ArgumentParser(
        description=description,
        epilog=f"settings: preset {'|'.join(PRESETS)}, {', '.join(defaults)}",
    )
    parser.add_argument("pairs", nargs="*", metavar="key value", help="overrides a setting")
    parser.add_argument("--special_token", nargs=3, metavar=("START", "END", "UNKNOWN"))
    parser.add_argument("--pool_size", type=positive, default=10000, help="lines sorted together")
    parser.add_argument(
        "--device", type=str.upper, choices=["CPU", "GPU"], help="by default, a GPU if there is one"
    )
    return parser


def say(line: str) -> None:
    """One write for the line and its end, so that trainers' lines do not run together."""
    print(f"{line}\n", end="", flush=True)


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")

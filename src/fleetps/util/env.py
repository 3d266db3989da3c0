"""Settings from the environment. An empty variable counts as unset; a bad one is named."""

import os

from fleetps.errors import ConfigurationError


def text(name: str) -> str:
    return os.environ.get(name, "").strip()


def is_on(name: str, default: bool = False) -> bool:
    if (value := text(name).lower()) not in ("", "0", "false", "1", "true"):
        raise ConfigurationError(f"{name} is {os.environ[name]!r}. Set it to 1 or 0.")
    return value in ("1", "true") if value else default


def required(name: str) -> str:
    if not text(name):
        raise ConfigurationError(f"{name} is not set, and this way of starting a job needs it.")
    return text(name)


def number(name: str, low: int, high: int, default: int | None = None) -> int:
    if default is not None and not text(name):
        return default
    value = required(name)
    return in_range(int(value) if value.isdecimal() else value, name, low, high)


def in_range(value: object, source: str, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise ConfigurationError(f"{source} is {value!r}. Set a whole number from {low} to {high}.")
    return value

"""Learns which ids will be looked up for given inputs, and forgets what does not pay."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from torch import Tensor

from fleetps.embedding.id_rules import IdRule, InputColumns, tensors_at

Key = TypeVar("Key", bound=Hashable)  # It stands for a table.

# Learning costs a pass over the inputs. It happens in the first rounds, and then in two of 256.
_FIRST_ROUNDS, _PERIOD = 8, 256
_PATIENCE = 4  # A table's rules are dropped once so many more guesses have failed than paid.
_MAX_RULES = 1024  # For one table. It also limits how many of its lookups a round learns from.


@dataclass
class _Table:
    rules: list[IdRule] = field(default_factory=list)
    credit: int = _PATIENCE


class IdGuesser(Generic[Key]):
    """A round is the lookups for one batch. A rule is adopted once it has held in two in a row."""

    def __init__(self) -> None:
        self._tables: dict[Key, _Table] = {}
        self._rounds = 0
        self._last: _Tally[Key] = _Tally({})

    @property
    def rule_count(self) -> int:
        return sum(len(table.rules) for table in list(self._tables.values()))

    def guess(self, inputs: object) -> dict[Key, list[Tensor]]:
        """Returns the ids of each lookup that it expects in each table."""
        tables = list(self._tables.items())
        tensors = tensors_at(inputs, {rule.path for _, table in tables for rule in table.rules})
        guesses = {}
        for key, table in tables:
            found = (
                rule.ids_of(tensors[rule.path]) for rule in table.rules if rule.path in tensors
            )
            if parts := [ids for ids in found if ids is not None]:
                guesses[key] = parts
        return guesses

    def begin(self, inputs: object, guessed: dict[Key, int]) -> "Round[Key]":
        """Ends the last round. `guessed` says how many ids of each table were pulled for this."""
        last, self._last = self._last, _Tally(guessed)
        for key, count in last.guessed.items():
            if table := self._tables.get(key):
                has_paid = 2 * last.served[key] >= count
                table.credit = min(table.credit + (1 if has_paid else -1), _PATIENCE)
                if table.credit <= 0:
                    self._tables.pop(key, None)
        self._rounds += 1
        is_learning = self._rounds <= _FIRST_ROUNDS or self._rounds % _PERIOD < 2
        return Round(self, self._last, (inputs, last.candidates) if is_learning else None)

    def adopt(self, key: Key, rules: set[IdRule]) -> None:
        """Takes one of `rules`, which all explain one lookup, unless it has one already."""
        known = self._tables.setdefault(key, _Table()).rules
        if rules.isdisjoint(known) and len(known) < _MAX_RULES:
            known.append(min(rules, key=IdRule.preference))


@dataclass
class _Tally(Generic[Key]):
    """What outlives a round. It holds no tensor, so that a batch is freed when the script's is."""

    guessed: dict[Key, int]
    served: Counter[Key] = field(default_factory=Counter)
    missed: Counter[Key] = field(default_factory=Counter)
    candidates: dict[Key, set[IdRule]] = field(default_factory=dict)


class Round(Generic[Key]):
    def __init__(
        self,
        guesser: IdGuesser[Key],
        tally: _Tally[Key],
        lesson: tuple[object, dict[Key, set[IdRule]]] | None,
    ) -> None:
        """To learn, it is given the inputs, and the rules that held in the round before."""
        self._guesser, self._tally, self._lesson = guesser, tally, lesson
        self._columns: InputColumns | None = None

    def note_served(self, key: Key, ids: Tensor) -> None:
        self._tally.served[key] += ids.numel()

    def note_missed(self, key: Key, ids: Tensor) -> None:
        self._tally.missed[key] += 1
        if self._lesson is None or self._tally.missed[key] > _MAX_RULES:
            return
        inputs, earlier = self._lesson
        self._columns = self._columns or InputColumns(inputs)
        rules = self._columns.explain(ids)
        self._tally.candidates.setdefault(key, set()).update(rules)
        if confirmed := rules & earlier.get(key, set()):
            self._guesser.adopt(key, confirmed)

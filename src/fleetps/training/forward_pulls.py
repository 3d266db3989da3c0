"""Pulls the rows for all lookups of a forward pass in one request, at the first of them.

The pass is the outermost call of a module. Its inputs say which ids to expect, by rules that were
learned in earlier passes. Every lookup checks its real ids, so a wrong guess costs only a pull.
"""

import weakref

import torch
from torch import Tensor, nn

from fleetps.embedding.guesser import IdGuesser
from fleetps.embedding.source import Found
from fleetps.training.remote_rows import PendingRows, PullKey, Pulls, Reads, send_pulls
from fleetps.util.torch_compat import ModuleCall, count_dispatch_modes, outermost_module_call

_MAX_GUESSED_FLOATS = 1 << 26  # Larger pulls gain nothing from sharing a request.
_NOTE = "fleetps_forward"
_Guessers = dict[tuple[bool, bool], IdGuesser[PullKey]]  # By training mode, and by grad mode.


class ForwardPulls:
    def __init__(self) -> None:
        self._guessers = weakref.WeakKeyDictionary[nn.Module, _Guessers]()

    def forget(self) -> None:
        """Must be called when a table leaves the servers, since a guess would still ask for it."""
        self._guessers.clear()

    def fetch(self, reads: Reads, key: PullKey, ids: Tensor, may_bypass: bool) -> Found:
        # Selective activation checkpointing is such a mode, and needs the same operations twice.
        if count_dispatch_modes() or (call := outermost_module_call()) is None:
            return _on_demand(key, ids, may_bypass).whole(ids)
        forward: _Forward | None = call.notes.get(_NOTE)
        if forward is None or forward.pushes != reads.pushes:
            guessers = self._guessers.setdefault(call.module, {})
            mode = call.module.training, torch.is_grad_enabled()
            guesser = guessers.get(mode) or guessers.setdefault(mode, IdGuesser())
            forward = call.notes[_NOTE] = _Forward(guesser, call, reads, may_bypass)
        return forward.fetch(key, ids, may_bypass)


class _Forward:
    """The pulls of one pass. They are freed when the module's call returns."""

    def __init__(
        self, guesser: IdGuesser[PullKey], call: ModuleCall, reads: Reads, may_bypass: bool
    ) -> None:
        self.pushes, self._reads = reads.pushes, reads
        self._guessed: Pulls = {}
        self._latest: Pulls = {}  # Each table's last pull on demand.
        inputs = call.inputs
        guesses = guesser.guess(inputs) if guesser.rule_count > 1 else {}
        if sum(ids.numel() * key[0].dim for key, ids in guesses.items()) > _MAX_GUESSED_FLOATS:
            guesses = {}
        self._round = guesser.begin(inputs, {key: ids.numel() for key, ids in guesses.items()})
        if guesses:
            may_bypass = may_bypass and not any(as_zeros for _, as_zeros in guesses)
            self._guessed = {key: _on_demand(key, ids, may_bypass) for key, ids in guesses.items()}
            reads.on_demand += may_bypass
            send_pulls(list(self._guessed.values()))

    def fetch(self, key: PullKey, ids: Tensor, may_bypass: bool) -> Found:
        if found := _find(self._guessed.get(key), ids, may_bypass):
            self._round.note_served(key, ids)
        if found := found or _find(self._latest.get(key), ids, may_bypass):
            self._reads.ahead += 1
            return found
        self._round.note_missed(key, ids)
        self._latest[key] = pull = _on_demand(key, ids, may_bypass)
        return pull.whole(ids)


def _on_demand(key: PullKey, ids: Tensor, may_bypass: bool) -> PendingRows:
    pull = PendingRows(key[0], ids, key[1])
    pull.may_bypass = may_bypass
    return pull


def _find(pull: PendingRows | None, ids: Tensor, may_bypass: bool) -> Found | None:
    """A pull that may have passed a push cannot serve a lookup that must see that push."""
    if pull is None or (pull.may_bypass and not may_bypass) or not pull.is_fresh:
        return None
    return pull.find(ids)

"""Pulls the rows for all lookups of a forward pass in one request, at the first of them.

The pass is the outermost call of a module. Its inputs say which ids to expect, by rules that were
learned in earlier passes. Every lookup checks its real ids, so a wrong guess costs only a pull.
"""

import weakref

import torch
from torch import Tensor, nn

from fleetps.embedding.guesser import IdGuesser
from fleetps.embedding.joint_batch import Expected
from fleetps.embedding.named import TableModule
from fleetps.training.pulls import Located, PendingRows, PullKey, Pulls, Reads, send_pulls
from fleetps.util.torch_compat import ModuleCall, count_dispatch_modes, outermost_module_call

_MAX_GUESSED_FLOATS = 1 << 26  # Larger pulls gain nothing from sharing a request.
_EMBEDDINGS = TableModule, nn.Embedding, nn.EmbeddingBag
_NOTE = "fleetps_forward"
_Guessers = dict[tuple[bool, bool], IdGuesser[PullKey]]  # By training mode, and by grad mode.


class ForwardPulls:
    def __init__(self) -> None:
        self._guessers = weakref.WeakKeyDictionary[nn.Module, _Guessers]()

    def forget(self) -> None:
        """Must be called when a table leaves the servers, since a guess would still ask for it."""
        self._guessers.clear()

    def fetch(self, reads: Reads, key: PullKey, ids: Tensor, may_bypass: bool) -> Located:
        # Selective activation checkpointing is such a mode, and needs the same operations twice.
        call = None if count_dispatch_modes() else outermost_module_call()
        if call is None or _is_one_table(call.module):
            return Expected(PendingRows({key[0]: [ids]}, key[1], may_bypass), 0, 0)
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
        self._latest: dict[PullKey, tuple[PendingRows, int]] = {}  # Each table's last on demand.
        inputs = call.inputs
        guesses = guesser.guess(inputs) if guesser.rule_count > 1 else {}
        counts = {key: sum(map(Tensor.numel, each)) for key, each in guesses.items()}
        if sum(count * key[0].dim for key, count in counts.items()) > _MAX_GUESSED_FLOATS:
            guesses, counts = {}, {}
        self._round = guesser.begin(inputs, counts)
        may_bypass = may_bypass and not any(as_zeros for _, as_zeros in guesses)
        self._guessed = Pulls(guesses, may_bypass)
        if guesses:
            reads.on_demand += may_bypass
            send_pulls(self._guessed.all)

    def fetch(self, key: PullKey, ids: Tensor, may_bypass: bool) -> Located:
        if found := _find(self._guessed.places.get(key), ids, may_bypass):
            self._round.note_served(key, ids)
        if found := found or _find(self._latest.get(key), ids, may_bypass):
            self._reads.ahead += 1
            return found
        self._round.note_missed(key, ids)
        self._latest[key] = place = PendingRows({key[0]: [ids]}, key[1], may_bypass), 0
        return Expected(*place, 0)


def _is_one_table(module: nn.Module) -> bool:
    """Its call has no other lookup to share a pull with, so there is nothing to learn."""
    return isinstance(module, _EMBEDDINGS) and next(module.children(), None) is None


def _find(place: tuple[PendingRows, int] | None, ids: Tensor, may_bypass: bool) -> Located | None:
    """A pull that may have passed a push cannot serve a lookup that must see that push."""
    if place is None:
        return None
    pull, table = place
    is_usable = (may_bypass or not pull.may_bypass) and pull.is_fresh(table)
    return pull.find(table, ids) if is_usable else None

"""Models and checkpoints as safetensors files. A checkpoint is a model file with more in it."""

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corpus import Vocabularies, Vocabulary
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from settings import InputError, ModelSettings
from torch import Tensor
from torch.optim import Optimizer
from transformer import Transformer

KEY = "transformer_nist"  # Of the JSON in a file's metadata.


@dataclass
class Progress:
    passes: int = 0
    global_step: int = 0
    tokens: int = 0  # Target tokens, over all trainers.
    train_s: float = 0.0


def save(
    path: Path,
    model: Transformer,
    vocabularies: Vocabularies,
    progress: Progress,
    optimizer: Optimizer | None = None,
) -> None:
    """Writes a model, or with the optimizer a checkpoint. `path` never holds a part of one."""
    tensors = {f"model/{name}": value for name, value in model.state_dict().items()}
    if optimizer:
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{index}/{name}": value for name, value in state.items()}
    facts = {
        "settings": dataclasses.asdict(model.settings),
        "vocabularies": [vocabulary.tokens for vocabulary in vocabularies],
        "special_tokens": vocabularies.target.special,
        "progress": dataclasses.asdict(progress),
    }
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.touch()
        mode = partial.stat().st_mode  # As the umask has it; safetensors makes its files private.
        save_file(tensors, partial, {KEY: json.dumps(facts, ensure_ascii=False)})
        partial.chmod(mode)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except SafetensorError as error:
        raise InputError(f"cannot write {path}: {error}") from None
    finally:
        partial.unlink(missing_ok=True)


class Saved:
    """A file that `save` wrote."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise InputError(f"{path} is not a file. Name a .safetensors file from train.py.")
        try:
            self._file = safe_open(path, "pt")
        except SafetensorError as error:
            raise InputError(f"{path} is not a whole safetensors file: {error}") from None
        if KEY not in (self._file.metadata() or {}):
            raise InputError(f"{path} was not written by train.py: it has no settings in it.")
        facts = json.loads(self._file.metadata()[KEY])
        self.path = path
        self.settings = ModelSettings(**facts["settings"])
        self.progress = Progress(**facts["progress"])
        self.vocabularies = Vocabularies(
            *(Vocabulary(tokens, facts["special_tokens"]) for tokens in facts["vocabularies"])
        )

    def require_settings(self, settings: dict[str, Any]) -> None:
        """Stops unless the weights fit these model settings."""
        for name, value in settings.items():
            if name not in ("dropout", "max_length") and value != getattr(self.settings, name):
                saved = getattr(self.settings, name)
                raise InputError(f"{self.path} was trained with {name} {saved}, not {value}.")

    def require_vocabulary(self, side: str, given: Vocabulary) -> None:
        saved = getattr(self.vocabularies, side)
        if given.special != saved.special:
            special = " ".join(saved.special)
            raise InputError(f"{self.path} was trained with --special_token {special}.")
        if given.tokens != saved.tokens:
            raise InputError(f"{self.path} was trained with another {side} vocabulary.")

    def load_weights(self, model: Transformer) -> None:
        model.load_state_dict(self._tensors("model/"))

    def load_state(self, optimizer: Optimizer) -> None:
        """Adam's moments and step counts. Its settings stay those of this run."""
        state: dict[int, dict[str, Tensor]] = {}
        for key, value in self._tensors("optimizer/").items():
            index, name = key.split("/")
            state.setdefault(int(index), {})[name] = value.clone()
        if not state:
            raise InputError(f"{self.path} has no optimizer state. Name a file from ckpt_dir.")
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def _tensors(self, prefix: str) -> dict[str, Tensor]:
        keys = self._file.keys()
        return {
            k.removeprefix(prefix): self._file.get_tensor(k) for k in keys if k.startswith(prefix)
        }

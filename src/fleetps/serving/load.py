"""Loads an export into a module, once."""

import os
import weakref
from pathlib import Path
from typing import TypeVar

from torch import nn

from fleetps.errors import ConfigurationError
from fleetps.serving import install
from fleetps.serving.pauses import calls_paused
from fleetps.serving.versions import read_update
from fleetps.util.locations import Location, locate

_Model = TypeVar("_Model", bound=nn.Module)

# This maps the `id` of each model that follows a folder to its `LiveModel`.
followed: "weakref.WeakValueDictionary[int, object]" = weakref.WeakValueDictionary()


def load_inference_model(
    model: _Model, dirname: str | os.PathLike[str], *, verify: bool = True
) -> _Model:
    """Fills `model` from what `fleet.save_inference_model` wrote, and returns it in `eval()` mode.

        model = fleetps.load_inference_model(Net(), "exported")
        with torch.inference_mode():
            scores = model(batch)

    It needs no job and no server. Rows are memory-mapped, and an unknown id reads as zeros. It goes
    by `state_dict` keys and table names, and changes nothing unless all of them match.
    `verify=False` checks the base's sizes alone, and so reads none of its files through. The files
    of a URL are first copied to this machine. Other threads' calls of the model see one version.
    """
    folder = check_arguments(model, dirname)
    update = read_update(folder, None, verify)
    if update.problem:
        raise update.problem
    change = install.prepare(model, folder, update)
    with calls_paused(model):
        change()
        return model.eval()


def check_arguments(model: nn.Module, dirname: str | os.PathLike[str]) -> Location:
    """Returns the folder, in a form that outlasts a change of the working directory."""
    if not isinstance(model, nn.Module):
        raise ConfigurationError(
            f"model is a {type(model).__name__}. Pass a module, then a folder."
        )
    if id(model) in followed:
        raise ConfigurationError(
            f"this {type(model).__name__} belongs to a LiveModel, which would load its own "
            "versions over this one. Close that first, or build another model."
        )
    return folder.absolute() if isinstance(folder := locate(dirname), Path) else folder

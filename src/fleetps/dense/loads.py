"""Notices `load_state_dict` on dense parameters.

Other edits are found by comparing values, and only what differs is sent. A load must replace all:
a loaded value may equal this worker's copy while the servers' has moved on.
"""

import weakref
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from fleetps.dense.group import DenseGroup
from fleetps.errors import ConfigurationError
from fleetps.util.torch_compat import own_parameters

# This maps each parameter's `id` to its group. The hook holds no group itself, so a hooked module
# can still be pickled.
_groups: "weakref.WeakValueDictionary[int, DenseGroup]" = weakref.WeakValueDictionary()


def watch(groups: list[DenseGroup], owners: dict[int, list[nn.Module]]) -> list[RemovableHandle]:
    modules: dict[int, nn.Module] = {}
    for group in groups:
        for parameter in group.parameters:
            _groups[id(parameter)] = group
            modules |= {id(module): module for module in owners[id(parameter)]}
    return [module.register_load_state_dict_pre_hook(note_load) for module in modules.values()]


def note_load(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any
) -> None:
    for name, parameter in own_parameters(module).items():
        if prefix + name in state and (group := _groups.get(id(parameter))):
            if metadata.get("assign_to_params_buffers"):
                raise ConfigurationError(
                    f"assign=True would replace {prefix + name!r}, and its distributed optimizer "
                    "would go on training the old one. Load with assign=False."
                )
            group.loaded.add(id(parameter))


# Users' pickles of hooked modules name the hook by this path.
note_load.__module__, note_load.__qualname__ = "fleetps.worker.loads", "_note"

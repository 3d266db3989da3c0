"""Notices `load_state_dict` and `state_dict` on the modules of dense parameters.

Other edits are found by comparing values, and only what differs is sent. A load must replace all:
a loaded value may equal this worker's copy while the servers' has moved on.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from fleetps.dense.group import DenseGroup
from fleetps.errors import ConfigurationError
from fleetps.util.torch_compat import before_load, own_parameters

# This maps each parameter's `id` to its group. The hook holds no group itself, so a hooked module
# can still be pickled.
_groups: "weakref.WeakValueDictionary[int, DenseGroup]" = weakref.WeakValueDictionary()
# This gives, for each group, what brings its optimizer's weights up to date.
_refreshers: "weakref.WeakKeyDictionary[DenseGroup, Callable[[], Any]]" = (
    weakref.WeakKeyDictionary()
)
# A `state_dict()` calls each module's hook. This has its `id`, its length, and what was refreshed.
_last: tuple[int, int, list[object]] = 0, 0, []


def watch(
    groups: list[DenseGroup], owners: dict[int, list[nn.Module]], refresh: Callable[[], None]
) -> list[RemovableHandle]:
    """`refresh` is a bound method, and is held weakly."""
    modules: dict[int, nn.Module] = {}
    for group in groups:
        _refreshers[group] = weakref.WeakMethod(refresh)
        for parameter in group.parameters:
            _groups[id(parameter)] = group
            modules |= {id(module): module for module in owners[id(parameter)]}
    hooks = [before_load(module, note_load) for module in modules.values()]
    return hooks + [nn.Module.register_state_dict_post_hook(m, note_save) for m in modules.values()]


def note_save(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Refreshes the weights, whose memory `state` shares, at the first of them that it is given."""
    global _last
    if _last[0] != id(state) or len(state) <= _last[1]:
        _last = id(state), 0, []
    done, _last = _last[2], (id(state), len(state), _last[2])
    for parameter in own_parameters(module).values():
        group = _groups.get(id(parameter))
        if group and (method := _refreshers[group]) not in done and (refresh := method()):
            done.append(method)
            refresh()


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

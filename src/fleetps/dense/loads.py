"""Notices `load_state_dict` and `state_dict` on the modules of dense parameters.

Other edits are found by comparing values, and only what differs is sent. A load must replace all:
a loaded value may equal this worker's copy while the servers' has moved on.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from fleetps.dense.group import DenseGroup
from fleetps.errors import ConfigurationError
from fleetps.util.torch_compat import before_load, own_parameters

# This maps each parameter's `id` to its group. The hook holds no group itself, so a hooked module
# can still be pickled.
_groups: "weakref.WeakValueDictionary[int, DenseGroup]" = weakref.WeakValueDictionary()
# This gives, for each group and each table, what brings its optimizer's weights up to date.
_refreshers: "weakref.WeakKeyDictionary[object, Callable[[], Any]]" = weakref.WeakKeyDictionary()
# A `state_dict()` calls each module's hook. This has its `id`, its length, and what was refreshed.
_last: tuple[int, int, list[object]] = 0, 0, []


def watch(
    groups: list[DenseGroup],
    tables: Iterable[object],
    owners: dict[int, list[nn.Module]],
    refresh: Callable[[], None],
) -> list[RemovableHandle]:
    """`refresh` is a bound method, and is held weakly. A table's module needs no hook."""
    modules: dict[int, nn.Module] = {}
    _refreshers.update(dict.fromkeys([*groups, *tables], weakref.WeakMethod(refresh)))
    for group in groups:
        for parameter in group.parameters:
            _groups[id(parameter)] = group
            modules |= {id(module): module for module in owners[id(parameter)]}
    hooks = [before_load(module, note_load) for module in modules.values()]
    return hooks + [nn.Module.register_state_dict_post_hook(m, note_save) for m in modules.values()]


def note_save(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    groups = (_groups.get(id(parameter)) for parameter in own_parameters(module).values())
    refresh_for(state, filter(None, groups))


def refresh_for(state: dict[str, Any], holders: Iterable[object]) -> None:
    """Refreshes the weights, whose memory `state` shares, at the first of them that it is given.

    `holders` has the groups or the table of the weights that `state` has just been given.
    """
    global _last
    if _last[0] != id(state) or len(state) <= _last[1]:
        _last = id(state), 0, []
    done, _last = _last[2], (id(state), len(state), _last[2])
    for method in filter(None, map(_refreshers.get, holders)):
        if method not in done and (refresh := method()):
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

"""Finds the modules and names of parameters, though an optimizer holds only the parameters."""

import gc
import weakref
from collections import defaultdict

from torch import nn

from fleetps.worker.rewrite import Stock

_named_models: "list[weakref.ref[nn.Module]]" = []


def name_after(model: nn.Module) -> None:
    """Makes this model's names win over those that `Survey` finds by itself."""
    _named_models[:] = [ref for ref in _named_models if ref() not in (None, model)]
    _named_models.append(weakref.ref(model))


def declared_name(parameter: nn.Parameter) -> str | None:
    for ref in reversed(_named_models):
        if (model := ref()) is not None:
            for name, candidate in model.named_parameters():
                if candidate is parameter:
                    return name
    return None


class Survey:
    """One walk over the living modules. Parameters are keyed by `id`."""

    def __init__(self) -> None:
        # `type(o)`, since `isinstance` would wake lazy proxies; `vars`, for half-built modules.
        modules: list[nn.Module] = [
            o for o in gc.get_objects() if issubclass(type(o), nn.Module) and "_modules" in vars(o)
        ]
        self.embeddings: dict[int, list[Stock]] = defaultdict(list)
        for module in modules:
            if isinstance(module, Stock):
                self.embeddings[id(module._parameters.get("weight"))].append(module)
        children = {id(child) for module in modules for child in module._modules.values()}
        self.names: dict[int, str] = {}
        for root in modules:
            if id(root) not in children:
                self._name(root, "", set())

    def _name(self, module: nn.Module, prefix: str, seen: set[int]) -> None:
        seen.add(id(module))
        for name, parameter in vars(module).get("_parameters", {}).items():
            self.names.setdefault(id(parameter), prefix + name)
        for name, child in vars(module).get("_modules", {}).items():
            if child is not None and id(child) not in seen:
                self._name(child, f"{prefix}{name}.", seen)

"""Finds the modules and names of parameters, though an optimizer holds only the parameters."""

import gc
from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from fleetps.embedding.named import TableModule
from fleetps.embedding.placeholder import EmptyParameter
from fleetps.embedding.rewrite import Stock
from fleetps.util.torch_compat import own_modules, own_parameters

# The models that were passed to `fleet.distributed_model` in this job, each with whether it has
# been given the servers' buffers.
models: dict[nn.Module, bool] = {}


def declared_names() -> dict[int, str]:
    """The names that those models give, by each parameter's `id`. A later model's name wins."""
    return {id(p): name for model in list(models) for name, p in model.named_parameters()}


class Survey:
    """One walk over the living modules. Parameters are keyed by `id`."""

    def __init__(self) -> None:
        # `isinstance` would wake lazy proxies, so each object's type is tested instead.
        modules: list[nn.Module] = [o for o in gc.get_objects() if issubclass(type(o), nn.Module)]
        modules = [module for module in modules if own_modules(module) or own_parameters(module)]
        self.owners: dict[int, list[nn.Module]] = defaultdict(list)
        for module in modules:
            for parameter in own_parameters(module).values():
                self.owners[id(parameter)].append(module)
        children = {id(child) for module in modules for child in own_modules(module).values()}
        self.names = declared_names()
        wrappers = (m for m in modules if isinstance(m, nn.parallel.DistributedDataParallel))
        self.under_ddp = {id(parameter) for m in wrappers for parameter in m.parameters()}
        self.roots = [module for module in modules if id(module) not in children]
        for root in self.roots:
            self._name(root, "", set())

    def embeddings(self, parameter: nn.Parameter) -> list[Stock]:
        """The stock embeddings whose weight it is."""
        owners = self.owners[id(parameter)]
        return [
            m
            for m in owners
            if isinstance(m, Stock) and own_parameters(m).get("weight") is parameter
        ]

    def trained_beside(self, trained: set[int]) -> Iterator[TableModule]:
        """Yields the named tables' modules whose nearest dense parameters are among `trained`."""

        def visit(module: nn.Module, is_trained: bool, seen: set[int]) -> Iterator[TableModule]:
            seen.add(id(module))
            if dense := [p for p in module.parameters() if not isinstance(p, EmptyParameter)]:
                is_trained = any(id(parameter) in trained for parameter in dense)
            if is_trained and isinstance(module, TableModule):
                yield module
            for child in own_modules(module).values():
                if child is not None and id(child) not in seen:
                    yield from visit(child, is_trained, seen)

        for root in self.roots:
            yield from visit(root, True, set())

    def _name(self, module: nn.Module, prefix: str, seen: set[int]) -> None:
        seen.add(id(module))
        for name, parameter in own_parameters(module).items():
            self.names.setdefault(id(parameter), prefix + name)
        for name, child in own_modules(module).items():
            if child is not None and id(child) not in seen:
                self._name(child, f"{prefix}{name}.", seen)

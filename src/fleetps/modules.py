"""`SparseEmbedding` and `SparseEmbeddingBag`: embeddings whose rows live on the servers alone."""

import operator
from typing import Any, Literal

from msgspec.structs import asdict
from torch import Tensor

from fleetps.embedding import lookup
from fleetps.embedding.named import TableModule
from fleetps.embedding.table import as_ids
from fleetps.entries import Entry
from fleetps.errors import ConfigurationError
from fleetps.protocol.specs import RowDtype, TableSpec
from fleetps.serving import programs
from fleetps.training import job, named_tables
from fleetps.util.torch_compat import state_without_parameters


class _InJob(TableModule):
    """Its table joins this process's job at its first use."""

    def __init__(
        self,
        name: str,
        dim: int,
        *,
        padding_idx: int | None = None,
        entry: Entry | None = None,
        max_rows: int | None = None,
        initializer: Literal["uniform", "normal"] = "uniform",
        init_scale: float = 0.01,
        seed: int = 0,
        row_dtype: RowDtype = "float32",
    ) -> None:
        super().__init__()
        spec = named_tables.make_spec(
            name, dim, initializer, init_scale, seed, entry, max_rows, row_dtype
        )
        self._spec = asdict(spec)  # Users' pickles hold it, so it is a plain dict.
        if padding_idx is not None and not -(2**63) <= operator.index(padding_idx) < 2**64:
            raise ConfigurationError(
                f"table {name!r} has padding_idx={padding_idx}, which is no id. Use 64 bits."
            )
        self.name, self.embedding_dim, self.padding_idx = name, spec.dim, padding_idx
        self._attach()

    def _attach(self) -> None:
        self._use(named_tables.table_for(TableSpec(**self._spec), job.access))

    # A copy of the module, by deepcopy or pickle, is another handle on the same table.
    def __getstate__(self) -> dict[str, Any]:
        exported = self._table if self._table.source.is_exported else None
        return state_without_parameters(self) | {"_table": exported, "_step": self._table.step()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if state["_table"]:
            self._use(state["_table"])
        else:
            self._attach()
        table, step = self._table, vars(self).pop("_step", self._table.step())
        table.is_copied, table.expects_rows = True, table.expects_rows or step > 0
        self._copied_at = step if table.step() else 0


class SparseEmbedding(_InJob):
    """An embedding in which any 64-bit id has a row of its own, stored on the servers.

        users = fleetps.SparseEmbedding("user", 16)
        optimizer = fleet.distributed_optimizer(torch.optim.Adam(users.parameters()))
        optimizer.minimize(users(torch.tensor([7, 2**62])).sum())

    A push creates a row; a lookup never does. Until then an id reads as its initial value, which
    depends only on the arguments below and the id, or as zeros in `eval()`. Its output has the
    module's device and dtype, which `.to()` sets as usual. The ids may be on any device.

    Args:
        name: Modules of one name share one table.
        dim: The width of a row.
        padding_idx: An id that reads as zeros and is never updated.
        entry: A `CountFilterEntry` or `ProbabilityEntry`. An id reads as zeros until it admits it.
        max_rows: Beyond so many, the least recently updated rows are dropped.
        initializer: "uniform" between -init_scale and init_scale, or "normal" with that
            standard deviation.
        init_scale: 0 makes rows start as zeros.
        seed: Another seed gives other initial values.
        row_dtype: "bfloat16" or "float16" halves the weights on the servers. Updates are computed
            in float32, and rounded at random.
    """

    __module__ = "fleetps.worker.embedding"  # Users' pickles name it by this path.

    @lookup.uncompiled
    def forward(self, input: Tensor) -> Tensor:
        self._refuse_proxy(input)
        if self._table.source.is_exported and programs.takes_over(self):
            return programs.look_up(self, input, None)
        return lookup.through_jagged(input, self._embed)

    def _embed(self, input: Tensor) -> Tensor:
        table, unknown_as_zeros = self._source()
        ids = as_ids(input, table.label)
        located = table.source.fetch(ids, unknown_as_zeros)
        return lookup.embed(table, located, ids, self._padding, reads_padding=False)


class SparseEmbeddingBag(_InJob):
    """Sums or averages bags of a `SparseEmbedding`'s rows, and is called like `nn.EmbeddingBag`.

        tags = fleetps.SparseEmbeddingBag("tag", 16, mode="mean")
        pooled = tags(torch.tensor([5, 9, 5]), offsets=torch.tensor([0, 2]))

    An empty bag gives zeros, and `padding_idx` does not count towards a mean. The other
    arguments are those of `SparseEmbedding`.
    """

    __module__ = "fleetps.worker.embedding"  # Users' pickles name it by this path.

    def __init__(
        self,
        name: str,
        dim: int,
        *,
        mode: Literal["sum", "mean"] = "sum",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        entry: Entry | None = None,
        max_rows: int | None = None,
        initializer: Literal["uniform", "normal"] = "uniform",
        init_scale: float = 0.01,
        seed: int = 0,
        row_dtype: RowDtype = "float32",
    ) -> None:
        if mode not in ("sum", "mean"):
            raise ConfigurationError(f"table {name!r} has mode={mode!r}. Use 'sum' or 'mean'.")
        super().__init__(
            name, dim, padding_idx=padding_idx, entry=entry, max_rows=max_rows,
            initializer=initializer, init_scale=init_scale, seed=seed, row_dtype=row_dtype,
        )  # fmt: skip
        self.mode, self.include_last_offset = mode, include_last_offset

    @lookup.uncompiled
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        self._refuse_proxy(input)
        options = self.mode, self.include_last_offset, self._padding
        bags = lookup.Bags(offsets, per_sample_weights, *options)
        if self._table.source.is_exported and programs.takes_over(self):
            return programs.look_up(self, input, bags)
        table, unknown_as_zeros = self._source()
        input, bags = bags.unnest(input)
        ids = as_ids(input, table.label)
        return lookup.embed_bags(table, table.source, ids, bags, unknown_as_zeros)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

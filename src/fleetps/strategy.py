"""How an optimizer trains, and Paddle's names for the same settings."""

import dataclasses
import difflib
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from fleetps.errors import ConfigurationError
from fleetps.protocol.messages import Consistency
from fleetps.util import env

log = logging.getLogger(__name__)

_MAX_PENDING = 64
_COMMUNICATOR_KEYS = (
    "max_merge_var_num",
    "send_queue_size",
    "independent_recv_thread",
    "min_send_grad_num_before_recv",
    "thread_pool_size",
    "send_wait_times",
    "runtime_split_send_recv",
    "launch_barrier",
    "lr_decay_steps",
    "use_ps_gpu",
    "heter_worker_device_guard",
)
_TRANSPILER_DEFAULTS = {
    "slice_var_up": True,
    "split_method": None,
    "min_block_size": 8192,
    "runtime_split_send_recv": False,
    "wait_port": True,
    "print_log": False,
}
_told_of: set[str] = set()


class _UnknownFieldError(ConfigurationError, AttributeError, TypeError):
    """Also what Python raises for an unknown attribute or keyword."""


def _is_count(value: object, low: int, high: float = math.inf) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and low <= value <= high


def _is_duration(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


_FIELDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "mode": (lambda v: v in ("async", "sync", "geo"), "'async', 'sync' or 'geo'"),
    "max_pending": (lambda v: _is_count(v, 0, _MAX_PENDING), f"an int from 0 to {_MAX_PENDING}"),
    "lookahead": (lambda v: v is None or isinstance(v, bool), "True, False or None"),
    "max_staleness": (lambda v: v is None or _is_count(v, 0), "None or an int from 0"),
    "on_nonfinite": (lambda v: v in ("raise", "skip"), "'raise' or 'skip'"),
    "timeout_s": (_is_duration, "a positive, finite number of seconds"),
    "wire_dtype": (lambda v: v in ("float32", "bfloat16"), "'float32' or 'bfloat16'"),
    "remote_embeddings": (lambda v: v in ("sparse", "all"), "'sparse' or 'all'"),
    "k_steps": (lambda v: _is_count(v, 1), "an int from 1"),
}


def default_timeout_s() -> float:
    for name, unit, a_second in (
        ("FLEETPS_TIMEOUT_S", "seconds", 1),
        ("FLAGS_rpc_deadline", "milliseconds", 1000),
    ):
        if text := env.text(name):
            try:
                timeout_s = float(text) / a_second
            except ValueError:
                timeout_s = math.nan
            if not _is_duration(timeout_s):
                raise ConfigurationError(f"{name} is {text!r}. Set a positive number of {unit}.")
            return timeout_s
    return 180.0


def _unknown(owner: str, name: str, known: Iterable[str]) -> _UnknownFieldError:
    nearest = difflib.get_close_matches(str(name), list(known), n=1, cutoff=0.5)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else f"It has {', '.join(known)}."
    return _UnknownFieldError(f"{owner} has no field {name!r}. {advice}")


def _say_once_unused(name: str) -> None:
    if name not in _told_of:
        _told_of.add(name)
        log.warning("%r tunes Paddle's own machinery, and has no effect in fleetps.", name)


def _flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise ConfigurationError(f"strategy.{name} is {value!r}. Set it to True or False.")
    return bool(value)


@dataclasses.dataclass(kw_only=True, init=False)
class DistributedStrategy:
    """The settings of one distributed optimizer, which takes a copy.

        strategy = fleet.DistributedStrategy(max_pending=0)
        strategy.on_nonfinite = "skip"
        optimizer = fleet.distributed_optimizer(optimizer, strategy)

    Attributes:
        mode: "async" applies each worker's push as it comes; "sync" applies the running workers'
            mean gradient; "geo" exchanges changes after `k_steps` local steps.
        max_pending: Pushes that a worker may have unanswered while it computes on. With 0, one
            worker equals plain torch. Sync mode always waits.
        lookahead: Whether async workers compute at dense weights extrapolated over their staleness.
            None does so where there are several workers and the optimizer has momentum.
        max_staleness: Steps that an async worker may run ahead of the slowest running one.
        on_nonfinite: "raise", or "skip" to drop the step, count it and warn.
        timeout_s: How long a server may be silent. The default is `FLEETPS_TIMEOUT_S`, or
            Paddle's `FLAGS_rpc_deadline` in milliseconds, or 180.
        k_steps: Local steps between exchanges in geo mode.
        wire_dtype: "bfloat16" halves the bytes of steps and lookups, by rounding the gradients and
            values that they carry. The servers keep float32.
        remote_embeddings: Which stock embeddings move to the servers: those with `sparse=True`, or
            "all". The others are dense parameters, which travel whole at each step.
    """

    mode: Literal["async", "sync", "geo"] = "async"
    max_pending: int = 1
    lookahead: bool | None = None
    max_staleness: int | None = None
    on_nonfinite: Literal["raise", "skip"] = "raise"
    timeout_s: float
    k_steps: int = 100
    wire_dtype: Literal["float32", "bfloat16"] = "float32"
    remote_embeddings: Literal["sparse", "all"] = "sparse"

    def __init__(self, **fields: Any) -> None:
        for name, value in ({"timeout_s": default_timeout_s()} | fields).items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIELDS:
            is_valid, expected = _FIELDS[name]
            if not is_valid(value):
                raise ConfigurationError(f"strategy.{name} is {value!r}. Set it to {expected}.")
        elif name not in (known := self._other_names()):
            raise _unknown(type(self).__name__, name, [*_FIELDS, *known])
        if name == "mode":
            self.__dict__.pop("_sync_k_steps", None)
        super().__setattr__(name, value)

    def _other_names(self) -> list[str]:
        return ["a_sync", "sync_mode", "a_sync_configs"]

    @property
    def _asks_for_geo_in_sync(self) -> bool:
        """`_sync_k_steps` exists while `a_sync` is set to False, and has Paddle's `k_steps`."""
        return bool(self.__dict__.get("_sync_k_steps"))

    @property
    def a_sync(self) -> bool:
        return self.mode != "sync"

    @a_sync.setter
    def a_sync(self, value: bool) -> None:
        if not _flag("a_sync", value):
            self.mode, self.__dict__["_sync_k_steps"] = "sync", 0
        elif not self.a_sync:
            self.mode = "geo" if self._asks_for_geo_in_sync else "async"

    @property
    def sync_mode(self) -> bool:
        return not self.a_sync

    @sync_mode.setter
    def sync_mode(self, value: bool) -> None:
        self.a_sync = not _flag("sync_mode", value)

    @property
    def a_sync_configs(self) -> dict[str, Any]:
        """Merges on assignment. A positive `k_steps` means geo mode, unless `a_sync` is False."""
        unused: dict[str, Any] = self.__dict__.get("_communicator", {})
        is_given = self.mode == "geo" or self._asks_for_geo_in_sync
        return {"k_steps": self.k_steps if is_given else -1} | unused

    @a_sync_configs.setter
    def a_sync_configs(self, configs: Mapping[str, Any]) -> None:
        unused = {key: value for key, value in configs.items() if key != "k_steps"}
        for key in unused:
            if key not in _COMMUNICATOR_KEYS:
                raise _unknown("a_sync_configs", key, ["k_steps", *_COMMUNICATOR_KEYS])
            _say_once_unused(key)
        if "k_steps" in configs:
            if is_geo := not _is_count(configs["k_steps"], -1, 0):
                self.k_steps = configs["k_steps"]
            if "_sync_k_steps" in self.__dict__:
                self.__dict__["_sync_k_steps"] = self.k_steps if is_geo else 0
            elif is_geo or self.mode == "geo":
                self.mode = "geo" if is_geo else "async"
        self.__dict__["_communicator"] = self.__dict__.get("_communicator", {}) | unused


class DistributeTranspilerConfig(DistributedStrategy):
    """Paddle 1's name for a strategy. As there, it starts in sync mode.

    strategy = fleet.DistributeTranspilerConfig()
    strategy.sync_mode = False
    """

    def __init__(self, **fields: Any) -> None:
        self.__dict__.update(_TRANSPILER_DEFAULTS)
        super().__init__(**({"mode": "sync"} | fields))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _TRANSPILER_DEFAULTS:
            _say_once_unused(name)
        super().__setattr__(name, value)

    def _other_names(self) -> list[str]:
        geo = ["geo_sgd_mode", "geo_sgd_need_push_nums"]
        return [*super()._other_names(), *geo, *_TRANSPILER_DEFAULTS]

    @property
    def geo_sgd_mode(self) -> bool:
        return self.mode == "geo"

    @geo_sgd_mode.setter
    def geo_sgd_mode(self, value: bool) -> None:
        if _flag("geo_sgd_mode", value) != self.geo_sgd_mode:
            self.mode = "geo" if value else "async"

    @property
    def geo_sgd_need_push_nums(self) -> int:
        return self.k_steps

    @geo_sgd_need_push_nums.setter
    def geo_sgd_need_push_nums(self, value: int) -> None:
        self.k_steps = value


def check_strategy(strategy: DistributedStrategy) -> None:
    """Refuses fields that conflict, so that nothing trains in another way than asked."""
    if not isinstance(strategy, DistributedStrategy):
        raise ConfigurationError(
            f"the strategy is a {type(strategy).__name__}. Pass a fleet.DistributedStrategy."
        )
    if strategy._asks_for_geo_in_sync:
        raise ConfigurationError(
            f"k_steps={strategy.k_steps} in strategy.a_sync_configs asks for geo mode, but "
            "strategy.a_sync is False. Set a_sync to True first, or drop k_steps for sync mode."
        )
    if strategy.mode == "geo" and (strategy.max_staleness is not None or strategy.lookahead):
        field = "lookahead" if strategy.lookahead else "max_staleness"
        raise ConfigurationError(
            f"strategy.{field} is for async mode, but the mode is 'geo'. Leave it as None, and "
            "lower k_steps to keep the workers closer."
        )
    if strategy.mode == "geo" and strategy.wire_dtype != "float32":
        raise ConfigurationError(
            "strategy.wire_dtype would round the weights that geo mode trains on the worker. Leave "
            "it as 'float32', and raise k_steps to send less."
        )


def consistency_of(strategy: DistributedStrategy) -> Consistency:
    """The servers' name for the strategy's mode."""
    is_bounded = strategy.mode == "async" and strategy.max_staleness is not None
    return "bounded" if is_bounded else strategy.mode

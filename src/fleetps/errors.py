"""The exceptions that fleetps raises."""


class FleetError(Exception):
    """The base of them all. The message names the subject, the cause and what to do."""


class ConfigurationError(FleetError, ValueError):
    """A setting, variable, endpoint or model that fleetps cannot work with."""


class ModelMismatchError(FleetError):
    """This worker's parameters, tables or optimizer differ from what the servers hold."""


class NonFiniteGradientError(FleetError):
    """A gradient holds NaN or infinity. Nothing of that step was pushed."""


class ServerUnavailableError(FleetError):
    """A server was silent for `timeout_s`, or has lost its tables."""


class CheckpointError(FleetError):
    """A checkpoint cannot be written, is missing or damaged, or does not match the model."""


class TableFullError(FleetError):
    """A server is at its memory limit, so some ids or state got no room. All else was applied."""


class InvalidDistributionError(FleetError, ValueError, RuntimeError):
    """The first row, of those given to the sampler, that cannot be drawn from.

    Attributes:
        reason: "nan", "inf", "negative", "no_mass", or "too_few" positive entries.
        row: Counted over the leading dimensions, flattened.
        column: Of the first bad entry. None for "no_mass" and "too_few".
        value: That entry, or None.
    """

    def __init__(
        self,
        message: str,
        *,
        reason: str | None = None,
        row: int | None = None,
        column: int | None = None,
        value: float | None = None,
    ) -> None:
        super().__init__(message)
        self.reason, self.row, self.column, self.value = reason, row, column, value


class CheckpointMismatchError(CheckpointError, ModelMismatchError):
    """Not public: the model differs from one that the servers took from a checkpoint."""


class ArgumentError(ConfigurationError, RuntimeError):
    """Not public: a `ConfigurationError` where the torch call that ours replaces raises this."""


class InitializerReplacedError(FleetError):
    """Not public: another worker has taken over setting the initial values that this one began."""


class TableReplacedError(FleetError):
    """Not public: a table was loaded or moved, so a read of its rows must start again."""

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
    """A server was silent for `timeout_s`, or has lost this worker's requests or tables."""

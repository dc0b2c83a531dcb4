"""Defines the package's exceptions and warnings."""


class Error(Exception):
    """Every error that we raise on purpose derives from this. The message names the cause."""


class ModelError(Error):
    """A model or a compiled file is unreadable, invalid or unsupported."""


class InputError(Error):
    """An argument, or a tensor given to a model, is not what it must be."""


class NeedsFixedShapes(InputError):
    """A node cannot be converted while the inputs have free dimensions."""

    def __init__(self, cause: str, may_be_invalid: bool = False) -> None:
        super().__init__(cause)
        self.may_be_invalid = may_be_invalid  # whether fixed shapes may be refused for the same cause


class GraphError(Error):
    """An operator graph breaks a fusion rule."""


class TargetError(Error):
    """The target is unknown, or this machine cannot build for it or run it."""


class RpcError(Error):
    """A device cannot be reached, or cannot be served."""


class ConnectionLost(RpcError):
    """A server or worker process crashed, hung or was disconnected."""


class RecordsWarning(UserWarning):
    """A records file has no records for this device."""


def reason_of(error: BaseException) -> str:
    """Returns the first line of another library's error, without its trace."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)

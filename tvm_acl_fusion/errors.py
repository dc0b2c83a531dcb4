"""The errors that we raise on purpose."""


class Error(Exception):
    """Base of every error that we raise on purpose. The message names the cause."""


class ModelError(Error):
    """A model or a compiled file is unreadable, invalid or unsupported."""


class InputError(Error):
    """An argument, or a tensor given to a model, is not what it must be."""


class GraphError(Error):
    """An operator graph breaks a fusion rule."""


class TargetError(Error):
    """The target is unknown, or this machine cannot build for it or run it."""


class RpcError(Error):
    """A device cannot be reached, or cannot be served."""


class Lost(RpcError):
    """The process at the other end crashed, hung or was cut off."""


class RecordsWarning(UserWarning):
    """A file of records has none for this device."""


def reason_of(error: BaseException) -> str:
    """The first line of another library's error, without its trace."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)

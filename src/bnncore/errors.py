"""bnncore's errors and its warning. Each error is a `BnnError` and the fitting built-in."""

import inspect
import warnings


class BnnError(Exception):
    """The base of all of bnncore's errors."""


class ShapeError(BnnError, ValueError):
    """Sizes disagree, or an array has the wrong number of axes."""


class BatchShapeError(ShapeError, AssertionError):
    """`PBPNet` got no batch of rows. Code written for bensemble catches `AssertionError`."""


class InvalidValueError(BnnError, ValueError):
    """A value is not allowed: NaN in data, a negative variance, an unknown option."""


class NoOptimumError(InvalidValueError):
    """Tuning found no finite optimum."""


class NotFittedError(BnnError, ValueError, AttributeError):
    """A model was used before it was fitted."""


class NotPositiveDefiniteError(BnnError, ValueError):
    """A factorisation failed. `index` is the failing pivot, counted from 0."""

    def __init__(self, message: str, index: int) -> None:
        super().__init__(message, index)  # both in args, so that it survives pickling
        self.index = index

    def __str__(self) -> str:
        return str(self.args[0])


class BackendError(BnnError, TypeError):
    """Arrays of two backends or devices were mixed, or a backend is not usable."""


class TooLargeError(BnnError, MemoryError):
    """A dense array would pass the limit of `set_memory_limit`."""


class FormatError(BnnError, ValueError):
    """A saved file is damaged, foreign or from a newer version."""


class BnnWarning(UserWarning):
    """A result is what was asked for, but probably not what was meant."""


def warn(message: str) -> None:
    """Issue a `BnnWarning` at the line that called into the library."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("bnncore.", "bnn_adapters.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, BnnWarning, stacklevel=level)


def located(error: BnnError, place: str) -> BnnError:
    """The error, with the batch or chunk that it came from in its message."""
    error.args = (f"In {place}: {error.args[0]}", *error.args[1:])
    return error

"""The errors that bnncore raises, and its warning.

Each error is both a `BnnError` and the built-in exception that fits it, such as `ValueError`.
"""

import inspect
import warnings


class BnnError(Exception):
    """The base class of all of bnncore's errors."""


class ShapeError(BnnError, ValueError):
    """Sizes disagree, or an array has the wrong number of axes."""


class BatchShapeError(ShapeError, AssertionError):
    """`PBPNet` was given something other than a batch of rows.

    It is also an `AssertionError`, because that is what code written for bensemble catches.
    """


class InvalidValueError(BnnError, ValueError):
    """A value is not allowed, such as NaN in data, a negative variance or an unknown option."""


class NoOptimumError(InvalidValueError):
    """Tuning found no finite optimum."""


class NotFittedError(BnnError, ValueError, AttributeError):
    """A model was used before it was fitted."""


class NotPositiveDefiniteError(BnnError, ValueError):
    """A matrix could not be factored, because it is not positive definite.

    Parameters
    ----------
    message
        What failed, and what to do about it.
    index
        The pivot at which the factorisation failed, counted from 0. It is kept as an attribute.
    """

    def __init__(self, message: str, index: int) -> None:
        super().__init__(message, index)  # pickle rebuilds an exception from its args
        self.index = index

    def __str__(self) -> str:
        return str(self.args[0])


class BackendError(BnnError, TypeError):
    """Arrays of two backends or devices were mixed, or a backend is not usable."""


class TooLargeError(BnnError, MemoryError):
    """A dense array would exceed the limit that was set with `set_memory_limit`."""


class FormatError(BnnError, ValueError):
    """A saved file is damaged, was not written by bnncore, or comes from a newer version."""


class BnnWarning(UserWarning):
    """A result is right, but slow to get or perhaps not what was expected."""


def warn(message: str) -> None:
    """Issue a `BnnWarning` that points at the line which called into the library."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("bnncore.", "bnn_adapters.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, BnnWarning, stacklevel=level)


def located(error: BnnError, place: str) -> BnnError:
    """Put the batch or chunk that an error came from at the start of its message."""
    error.args = (f"In {place}: {error.args[0]}", *error.args[1:])
    return error

"""`compare`, its result, and the assertion."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np
from tabulate import tabulate

import bnncore
from bnn_conformance.comparison.blame import Blame
from bnn_conformance.comparison.machine import Machine
from bnn_conformance.comparison.trial import DTYPES, Trial
from bnn_conformance.comparison.truth import Truth, find_truth
from bnn_conformance.reference.scalars import Raw
from bnn_conformance.reference.tape import limits
from bnncore import BackendError, BnnWarning, InvalidValueError
from bnncore.backend import backend_of
from bnncore.backend.inputs import check_integer, check_number, check_option

Names: TypeAlias = str | Sequence[str] | None


class Comparison:
    """What `compare` found. Printing it gives a table, and the blame for each failure.

    Attributes
    ----------
    errors
        For each ``(backend, dtype)``, the largest relative error of any entry of any output. It is
        infinite if the backend raised an exception, or gave NaN in place of a number.
    tolerances
        For each dtype, the error that is allowed.
    references
        For each ``(backend, dtype)``, how the reference was computed, such as ``"50 digits"``.
    changed_dtypes
        For each ``(backend, dtype)`` that has any, the outputs of another floating dtype, and that
        dtype. The printed report lists them too.
    """

    def __init__(self, trials: dict[tuple[str, str], Trial], tolerance: float | None) -> None:
        self._trials = trials
        self.errors = {key: trial.error for key, trial in trials.items()}
        self.references = {key: trial.truth.description for key, trial in trials.items()}
        self.changed_dtypes = {k: x.other_dtypes for k, x in trials.items() if x.other_dtypes}
        self.tolerances = {dtype: tolerance or _default_tolerance(dtype) for _, dtype in trials}

    def _trial(self, backend: str, dtype: str) -> Trial:
        if (backend, dtype) not in self._trials:
            raise InvalidValueError(f"{backend, dtype} was not compared; {[*self._trials]} were.")
        return self._trials[backend, dtype]

    def _outcome(self, key: tuple[str, str]) -> str:
        if self.errors[key] > self.tolerances[key[1]]:
            return "FAIL"
        return "not judged" if self._trials[key].doubt else "ok"

    @property
    def ok(self) -> bool:
        """Whether every error is within its tolerance, against a reference that can show it."""
        return all(self._outcome(key) == "ok" for key in self._trials)

    def entry_errors(self, backend: str, dtype: str) -> list[np.ndarray]:
        """Give the error of every entry, to locate a fault within a sweep.

        Parameters
        ----------
        backend, dtype
            Their names, as `compare` was given them.

        Returns
        -------
        A NumPy array for each output, in its shape. There are none if the backend raised.
        """
        return list(self._trial(backend, dtype).errors.values())

    def blame(self, backend: str, dtype: str) -> Blame:
        """Find where most of the digits went. This runs the function again.

        Parameters
        ----------
        backend, dtype
            Their names, as `compare` was given them.

        Returns
        -------
        The operation, its file and line, and whether the formula or the backend is at fault.
        """
        trial = self._trial(backend, dtype)
        with trial.machine.running():
            return trial.blame

    def __str__(self) -> str:
        rows, notes = [], []
        for key, trial in self._trials.items():
            allowed, outcome = self.tolerances[key[1]], self._outcome(key)
            kinds = {x.elementwise for x in trial.expected.values()}
            measure = " or ".join("each entry" if x else "the largest" for x in sorted(kinds))
            rows.append([*key, f"{trial.error:.1e}", f"{allowed:.1e}", measure, outcome])
            if outcome == "FAIL":
                notes.append(f"{key[0]}, {key[1]}: {trial.location(allowed)}\n  {self.blame(*key)}")
            elif outcome != "ok":
                notes.append(f"{key[0]}, {key[1]}: {trial.doubt}")
            for name, dtype in trial.other_dtypes.items():
                notes.append(f"{key[0]}, {key[1]}: the dtype of {name} has changed to {dtype}.")
        header = ["backend", "dtype", "error", "tolerance", "relative to", ""]
        references = " or ".join(dict.fromkeys(self.references.values()))
        table = tabulate(rows, header, disable_numparse=True)
        return "\n".join([f"The reference is in {references}.", table, *notes])

    __repr__ = __str__


def _default_tolerance(dtype: str) -> float:
    """Three digits may go, or half of them if that is fewer."""
    epsilon = limits(dtype)[0]
    return min(1000 * epsilon, math.sqrt(epsilon))


def _names(what: str, given: str | Iterable[str]) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    if not names or not all(isinstance(name, str) for name in names):
        raise InvalidValueError(f"{what} must be one name or more, as strings, not {given!r}.")
    return names


def _machines(backends: Names, dtypes: Names) -> dict[tuple[str, str], Machine]:
    if backends is None:
        backends = [name for name, status in bnncore.backends().items() if status.usable]
    machines = {}
    for label in _names("backends", backends):
        for dtype in _names("dtypes", DTYPES[2:] if dtypes is None else dtypes):
            machine = Machine.open(label, check_option("Each of dtypes", dtype, DTYPES))
            if machine.has_dtype:
                machines[label, dtype] = machine
            elif dtypes is not None:
                raise BackendError(f"Backend {label!r} has no {dtype}. Leave one of the two out.")
    return machines


def _on_host(arrays: Iterable[Raw]) -> list[Raw]:
    """Turn arrays, lists, frames and floats into NumPy's arrays, and leave settings as they are."""
    found: list[Raw] = []
    for index, x in enumerate(arrays):
        if not (x is None or isinstance(x, int | str | np.integer)):
            ops = backend_of(x)
            x = np.array(ops.to_host(ops.plain(x, f"argument {index}")))
            if x.dtype.kind == "c":
                raise InvalidValueError(f"argument {index} must hold real numbers, not {x.dtype}.")
            x = x if x.dtype.kind in "biu" else x.astype(float)
        found.append(x)
    kinds = [x.dtype.kind if isinstance(x, np.ndarray) else "" for x in found]
    if "f" in kinds:
        return found
    if not {"i", "u"} & set(kinds):
        raise InvalidValueError("compare needs an argument that is an array of numbers or a float.")
    return [
        x.astype(float) if kind in ("i", "u") else x for x, kind in zip(found, kinds, strict=True)
    ]


def compare(
    function: Callable[..., object],
    *arrays: object,
    backends: Names = None,
    dtypes: Names = None,
    tolerance: float | None = None,
    elementwise: bool | None = None,
    digits: int | None = None,
) -> Comparison:
    """Hold a function, on each backend and dtype, to the same function in 50 digits.

    If the inputs are too large for that, the reference is in float64, and a `BnnWarning` says so.

    Parameters
    ----------
    function
        A deterministic function that is written against the Array API. It returns arrays or
        numbers, alone or in tuples, lists, dicts or dataclasses.
    arrays
        Its arguments: arrays of any backend, lists, data frames or floats. Real ones are rounded to
        each dtype before the reference sees them. Arrays of integers stay so, unless no argument is
        real. An ``int``, a ``bool``, a string or None is passed as it is.
    backends
        Names of backends or of Array API modules, each with an optional device as in
        ``"torch@cuda"``. The default is every usable backend.
    dtypes
        Any of ``"float16"``, ``"bfloat16"``, ``"float32"`` and ``"float64"``. The default is the
        last two, where a backend has them.
    tolerance
        The relative error that is allowed. The default is 1,000 times the dtype's epsilon, or the
        square root of the epsilon if that is less.
    elementwise
        Whether an error is relative to its own entry, or to the largest entry of its output. The
        default is its own, unless a matrix product or a factorisation went into the output.
    digits
        The precision of the reference, to be used however long it takes.

    Returns
    -------
    The errors, and a way to blame each on an operation.

    Examples
    --------
    >>> report = compare(lambda x: (1 + x) - 1, [1e-6, 1e-3], backends=["numpy"])
    >>> f"{report.errors['numpy', 'float32']:.2f}"
    '0.05'
    >>> report.blame("numpy", "float32").operation
    'subtract'
    """
    if not callable(function):
        raise InvalidValueError(f"function must be callable, not a {type(function).__name__}.")
    tolerance = None if tolerance is None else check_number("tolerance", tolerance, above=0)
    digits = None if digits is None else check_integer("digits", digits, 20)
    machines = _machines(backends, dtypes)
    hosts, trials = _on_host(arrays), {}
    shared: dict[object, Truth] = {}
    for key, machine in machines.items():
        with machine.running():
            arguments = [
                machine.host(machine.array(x)) if isinstance(x, np.ndarray) else x for x in hosts
            ]
            # Backends may round differently, as those that flush small numbers to 0 do.
            seen = machine.dtype, *(x.tobytes() for x in arguments if isinstance(x, np.ndarray))
            truth = shared.get(seen) or find_truth(function, arguments, machine, digits)
            if truth.tape and not truth.tape.guided:
                shared[seen] = truth
            trials[key] = Trial(function, arguments, machine, truth, elementwise)
    for words in {trial.truth.description for trial in trials.values() if not trial.truth.digits}:
        advice = "Errors in float64 are then only differences between backends."
        warnings.warn(f"The reference is in {words}. {advice}", BnnWarning, stacklevel=2)
    return Comparison(trials, tolerance)


def assert_accurate(
    function: Callable[..., object],
    *arrays: object,
    backends: Names = None,
    dtypes: Names = None,
    tolerance: float | None = None,
    elementwise: bool | None = None,
    digits: int | None = None,
) -> None:
    """Fail a test, with the table and the blame, unless `compare` finds every error in tolerance.

    It also fails if the reference cannot judge, as one in float64 cannot judge float64.

    Parameters
    ----------
    function, arrays, backends, dtypes, tolerance, elementwise, digits
        As for `compare`.

    Examples
    --------
    >>> assert_accurate(lambda x: x / (1 + x), [1e-6, 1e-3], backends=["numpy"])
    """
    __tracebackhide__ = True
    found = compare(
        function,
        *arrays,
        backends=backends,
        dtypes=dtypes,
        tolerance=tolerance,
        elementwise=elementwise,
        digits=digits,
    )
    if not found.ok:
        raise AssertionError(str(found))

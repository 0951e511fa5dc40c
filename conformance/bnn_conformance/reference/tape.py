"""The record of one run of the reference: each operation, its exact result, and its line."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from bnn_conformance.reference import kernels
from bnn_conformance.reference.scalars import Kernel, Raw, lift, mp

BFLOAT16 = type("BFloat16", (), {"__repr__": lambda self: "bfloat16"})()
"""The one dtype that NumPy lacks. All others are NumPy's, and ``str`` gives the name of each."""

# For each factorisation, the results whose columns (-2) or rows (-1) have an arbitrary sign.
_SIGNED = {
    "linalg.eigh": {1: -2},
    "linalg.qr": {0: -2, 1: -1},
    "linalg.svd": {0: -2, 2: -1},
    "primitive.eigh": {1: -2},
    "primitive.qr_triangle": {0: -1},
    "primitive.svd": {1: -1},
}


class TooMuchWork(BaseException):
    """The run went over its budget. The function under test must not catch this."""


def walk(function: Kernel, tree: Raw) -> Raw:
    """Apply a function to the leaves of nested tuples, lists, dicts and slices."""
    if isinstance(tree, tuple | list):
        items = [walk(function, item) for item in tree]
        return getattr(type(tree), "_make", list if isinstance(tree, list) else tuple)(items)
    if isinstance(tree, dict):
        return {key: walk(function, item) for key, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*walk(function, (tree.start, tree.stop, tree.step)))
    return function(tree)


def leaves(tree: Raw) -> list[Raw]:
    """List the leaves that `walk` visits."""
    found: list[Raw] = []
    walk(found.append, tree)
    return found


def is_real(x: Raw) -> bool:
    """Whether this is a dtype, or an array of the reference, of real floating numbers."""
    dtype = getattr(x, "dtype", x)
    return dtype is BFLOAT16 or (isinstance(dtype, np.dtype) and dtype.kind in "fO")


def limits(dtype: Raw) -> tuple[float, float, float]:
    """The epsilon, the smallest normal number and the largest number of a dtype or its name."""
    if str(dtype) == "bfloat16":
        return 2.0**-7, 2.0**-126, (2 - 2.0**-7) * 2.0**127
    info = np.finfo(dtype)
    return float(info.eps), float(info.smallest_normal), float(info.max)


@dataclass(eq=False)
class Value:
    """An array that was made on the tape. Unlike the array, it never changes."""

    exact: Raw
    dtype: Raw
    mixed: bool = False  # whether a matrix operation went into it
    step: "Step | None" = None

    def floats(self) -> Raw:
        """The values, with real numbers rounded to float64."""
        return self.exact.astype(float) if is_real(self.dtype) else self.exact


@dataclass(eq=False)
class Step:
    """One operation. `operator` is Python's function for it, if it was written as an operator."""

    name: str
    arguments: tuple[tuple[Raw, ...], dict[str, Raw]]
    operator: Kernel | None
    file: str
    line: int
    results: list[Value] = field(default_factory=list)

    @property
    def operands(self) -> list[Value]:
        """The arrays among its arguments."""
        return [x for x in leaves(self.arguments) if isinstance(x, Value)]


class Guide(Protocol):
    """A backend, which settles what mathematics leaves open: signs, and random draws."""

    def imitate(self, step: Step) -> list[Raw]:
        """Its results for a step's operands, as NumPy arrays."""

    def streams(self, rng: Raw, count: int) -> Raw:
        """Its primitive of that name."""

    def normal(self, rng: Raw, shape: tuple[int, ...]) -> Raw:
        """Its primitive of that name, as a NumPy array."""


def _caller() -> tuple[str, int]:
    """The file and line that called into this package."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)


def _with_signs(name: str, results: list[Raw], models: list[Raw]) -> None:
    """Turn the vectors of a factorisation, in place, to point as those of `models` do."""
    first, axis = next(iter(_SIGNED[name].items()))
    flips = np.sum(results[first].astype(float) * models[first], axis=axis) < 0
    for index, axis in _SIGNED[name].items():
        vectors = results[index] if axis == -1 else results[index].mT
        count = min(vectors.shape[-2], flips.shape[-1])
        vectors[..., :count, :] *= np.where(flips, -1, 1)[..., :count, None]


@dataclass(eq=False)
class Tape:
    """The steps of one run, in `digits` decimal digits, or in float64 if that is None."""

    digits: int | None
    backend: Guide
    budget: float = math.inf
    steps: list[Step] = field(default_factory=list)
    guided: bool = False  # whether the result depends on the backend
    writes: int = 0  # the number of assignments in place so far

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Make this the tape that operations go to, at its precision."""
        token = CURRENT.set(self)
        try:
            with mp.workdps(self.digits or 15):
                yield
        finally:
            CURRENT.reset(token)

    @property
    def guide(self) -> Guide:
        """The backend. Asking for it marks the run as one that other backends cannot share."""
        self.guided = True
        return self.backend

    def spend(self, work: float) -> None:
        """Count work against the budget, before it is done."""
        self.budget -= work
        if self.budget < 0:
            raise TooMuchWork

    def held(self, x: Raw) -> Raw:
        """Give an array the form in which this tape holds numbers."""
        x = np.asarray(x)
        if x.dtype.kind not in "biufO":
            raise NotImplementedError(f"it has no {x.dtype}")
        if not is_real(x):
            return x
        if self.digits is None:
            return x.astype(float, copy=False)
        if x.dtype == object and all(issubclass(own, mp.mpf) for own in set(map(type, x.flat))):
            return x  # which may be a view
        self.spend(x.size)
        return lift(x)

    def evaluate(self, step: Step, read: Callable[[Value], Raw]) -> Raw:
        """Compute a step, with ``read(operand)`` for each of its operands."""

        def raw(x: Raw) -> Raw:
            if isinstance(x, Value):
                return read(x)
            if isinstance(x, np.ndarray | np.floating):
                return self.held(x)
            return np.dtype(object if self.digits else float) if is_real(x) else x

        args, kwargs = walk(raw, step.arguments)
        kwargs.pop("device", None)
        if step.name in ("linalg.pinv", "linalg.matrix_rank") and kwargs.get("rtol") is None:
            kwargs["rtol"] = max(args[0].shape[-2:]) * limits(step.operands[0].dtype)[0]
        kernel = kernels.in_float64(step.name)
        if self.digits is not None:
            floating = any(is_real(x) or isinstance(x, float) for x in leaves((args, kwargs)))
            kernel = kernels.in_digits(step.name, floating)
        result = walk(self.held, kernel(*args, **kwargs))
        if step.name in _SIGNED:
            models = [x.floats() for x in step.results] or self.guide.imitate(step)
            if models:
                _with_signs(step.name, leaves(result), models)
        return result

    def record(
        self, name: str, arguments: Raw, operator: Kernel | None, read: Callable[[Value], Raw]
    ) -> tuple[Step, Raw]:
        """Compute an operation, and add it to the tape. It returns the step and NumPy's result."""
        if name not in kernels.NAMES:
            raise NotImplementedError(f"it has no {name}")
        step = Step(name, arguments, operator, *_caller())
        arrays = [getattr(x, "exact", x) for x in leaves(arguments)]
        self.spend(kernels.cost(name, [x.shape for x in arrays if isinstance(x, np.ndarray)]))
        result = self.evaluate(step, read)
        operands = [x for x in step.operands if is_real(x.dtype)]
        given = [x for x in leaves(arguments) if x is BFLOAT16 or isinstance(x, np.dtype)]
        dtype = widest([*filter(is_real, given)] or [x.dtype for x in operands])
        mixed = kernels.mixes(name) or (any(x.mixed for x in operands) and "_like" not in name)
        step.results = [
            Value(x.copy(), dtype if is_real(x) else x.dtype, mixed, step) for x in leaves(result)
        ]
        self.steps.append(step)
        return step, result


def widest(dtypes: list[Raw]) -> Raw:
    """The real dtype with the most digits, or the default one if there is none to choose from."""
    return min(dtypes, key=lambda dtype: limits(dtype)[0], default=np.dtype(float))


CURRENT: ContextVar[Tape] = ContextVar("tape")

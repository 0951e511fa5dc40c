"""A likelihood that is given as a log density, whose curvature a framework derives."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, Self, cast

from bnncore.backend import backend_of, get_backend
from bnncore.backend.inputs import Call, check_integer
from bnncore.backend.memory import chunks, reserve
from bnncore.backend.records import RECORDS
from bnncore.errors import BackendError, InvalidValueError, ShapeError
from bnncore.jacobians.root import Root
from bnncore.likelihoods.base import Likelihood
from bnncore.maths.decompositions import symmetric_root
from bnncore.maths.linalg import add_up, diagonal, epsilon, nan_unless, transpose
from bnncore.typing import A, Array

_HALVINGS = 22
_NATS = 0.01  # a smaller change of slope over a whole line may be rounding


class DerivedLikelihood(Likelihood, Generic[A]):
    """The part of an adapter's ``LogDensity`` that needs no framework."""

    backend: ClassVar[str]
    # A subclass that is a record has its own __init__, and may leave these out.
    sample: Callable[..., A] | None = None
    samples: int = 256
    _keep: Callable[[Array], Array] = staticmethod(lambda x: x)

    def __init__(
        self, function: Callable[[A, A], A], sample: Callable[..., A] | None, samples: int
    ) -> None:
        for name, given in {"function": function, "sample": sample or callable}.items():
            if not callable(given):
                raise InvalidValueError(f"{name} must be callable, not {given!r:.60}.")
        self.function, self.sample = function, sample
        self.samples = check_integer("samples", samples)

    @classmethod
    def wrap(cls, given: Any) -> Any:
        """Return a plain function as a likelihood, and a name or a likelihood as it is."""
        if isinstance(given, Mapping):
            return {name: cls.wrap(own) for name, own in given.items()}
        if isinstance(given, Likelihood | str | type) or not callable(given):
            return given
        return cls(given)  # type: ignore[call-arg]  # the adapters' classes have defaults

    @abstractmethod
    def _differentiate(self, function: Callable[[A], A], x: A) -> A:
        """The gradient of a function that gives one number, which can be differentiated again."""

    @abstractmethod
    def _draw(self, outputs: A, seed: int) -> A:
        """Targets from `sample`, which are the same for the same `seed`."""

    def _merged(self, call: Call, other: Likelihood) -> Likelihood:
        merged = super()._merged(call, other)
        # A function may be a copy from another process, so only its instructions can be compared.
        functions = self.function, cast("Self", other).function
        codes = [own.__code__ for own in functions if hasattr(own, "__code__")]
        if len({(code.co_code, code.co_names, code.co_consts) for code in codes}) > 1:
            raise InvalidValueError(
                "Cannot add summaries of different log densities. Use one function for both."
            )
        return merged

    def _as_constant(self) -> Self:
        if type(self) in RECORDS:  # the fit has cut its fields off already
            return self
        constant = copy.copy(self)
        constant._keep = get_backend(self.backend).constant
        return constant

    def totals(
        self, call: Call[Array], outputs: Array, targets: Array, weight: Array | None
    ) -> Array:
        return self._keep(super().totals(call, outputs, targets, weight))

    def stored_root(self, call: Call, outputs: Array, targets: Array) -> Root:
        return super().stored_root(call, outputs, targets).map(self._keep)

    def _call(self, outputs: Array, targets: Array) -> A:
        if (found := backend_of(outputs).name) != self.backend:
            raise BackendError(
                f"This LogDensity differentiates with {self.backend}, but the outputs belong to "
                f"{found}. Convert them with bnncore.to_backend."
            )
        return self.function(cast("A", outputs), cast("A", targets))

    def log_prob(self, outputs: Array, targets: Array) -> A:
        logs, shape = self._call(outputs, targets), tuple(outputs.shape)
        found = tuple(getattr(logs, "shape", ()))
        if found not in (shape, shape[:-1]):
            raise ShapeError(
                f"The log density must give the shape {shape[:-1]} or {shape} for outputs {shape} "
                f"and targets {tuple(targets.shape)}, but gave {found}. It must not sum the rows."
            )
        return backend_of(logs).xp.sum(logs, axis=-1) if found == shape else logs

    def _result_shape(self, outputs: Array, targets: Array) -> tuple[int, ...]:
        found = tuple(self._call(outputs, targets).shape)
        return found[:-1] if found[1:] == tuple(outputs.shape[1:]) else found

    def gradient(self, outputs: Array, targets: Array) -> A:
        at = cast("A", outputs)
        xp = backend_of(at).xp
        return self._differentiate(lambda x: xp.sum(self.log_prob(x, targets)), at)

    def _hessian(self, outputs: A, targets: A) -> A:
        """That of ``-log_prob``. The rows are independent, so one pass gives a column of each."""
        xp = backend_of(outputs).xp

        def column(k: int) -> A:
            return self._differentiate(
                lambda x: -xp.sum(self.gradient(x, targets)[..., k]), outputs
            )

        return xp.stack([column(k) for k in range(outputs.shape[-1])], axis=-1)

    def _fisher(self, outputs: A) -> A:
        """The mean outer product of the gradients, at targets from `sample`."""
        ops, (rows, *rest) = backend_of(outputs), outputs.shape
        xp, call = ops.xp, Call(ops, outputs.dtype, True)

        def outer_products(some: slice) -> A:
            shape = (some.stop - some.start, *outputs.shape)
            copies = xp.reshape(xp.broadcast_to(outputs, shape), (shape[0] * rows, *rest))
            drawn = xp.astype(self._draw(ops.constant(copies), some.start), outputs.dtype)
            targets = self.check_targets(call, "The result of sample", drawn, copies.shape)
            scores = xp.reshape(self.gradient(copies, targets), shape)
            scores = xp.permute_dims(scores, (*range(1, len(shape)), 0))
            return ops.matmul(scores, transpose(scores))

        runs = chunks(self.samples, math.prod(outputs.shape))
        return add_up(map(outer_products, runs)) / self.samples

    def _kinked(self, outputs: Array, targets: Array, flat: Array) -> Any:
        """The rows in which the slope jumps, which no Hessian sees.

        Each row is bisected on a line, towards the greater change of slope. The line leads to the
        next row's outputs or, for outputs that are `flat` in every row, uphill past the peak.
        """
        ops = backend_of(outputs)
        xp, start, targets = ops.xp, ops.constant(outputs), ops.constant(targets)
        uphill = ops.constant(self.gradient(start, targets)) * xp.astype(flat, start.dtype)
        steepness = ops.sum_squares(uphill)
        climbs = steepness > 0
        rise = 1000 + 2 * xp.abs(ops.constant(self.log_prob(start, targets)))
        uphill = uphill * (rise / xp.where(climbs, steepness, xp.ones_like(rise)))[..., None]
        line = xp.where(
            climbs[..., None], uphill, xp.concat([start[1:, ...], start[:1, ...]]) - start
        )

        def slope(share: Array) -> Array:
            gradient = self.gradient(start + share[..., None] * line, targets)
            return xp.sum(ops.constant(gradient) * line, axis=-1)

        low = xp.zeros_like(rise)
        before, after = slope(low), slope(low + 1)
        least = (before - after) / 16  # a smooth slope's change falls below this, but no jump does
        kinked = climbs | (before - after > _NATS)
        for step in range(1, _HALVINGS + 1):
            if ops.readable(kinked) and not bool(xp.any(kinked)):
                break
            middle = slope(low + 0.5**step)
            later = middle - after > before - middle
            low = xp.where(later, low + 0.5**step, low)
            before, after = xp.where(later, middle, before), xp.where(later, after, middle)
            kinked = kinked & (before - after >= least)
        return kinked

    def fisher_root(self, outputs: Array, targets: Array) -> A:
        ops, shape = backend_of(outputs), (*outputs.shape, outputs.shape[-1])
        reserve("The curvature in the outputs", shape, outputs, "Use smaller batches")
        xp, call, at = ops.xp, Call(ops, outputs.dtype, True), cast("A", outputs)
        found = self._fisher(at) if self.sample else self._hessian(at, cast("A", targets))
        found = cast("A", call.finite("The curvature of the log density", found))
        if math.prod(shape) == 0:
            return found
        # Rounding is judged against each output's largest curvature in any of the rows.
        squares = xp.reshape(diagonal(ops.constant(found)), (-1, shape[-1]))
        unit = xp.sqrt(xp.max(xp.abs(squares), axis=0))
        smooth = xp.ones_like(found[..., 0, 0]) > 0
        smooth = smooth if self.sample else ~self._kinked(outputs, targets, ~(unit > 0))
        if call.reads(smooth) and not bool(xp.all(smooth)):
            raise InvalidValueError(
                "The log density has a kink, as an absolute error has, or no peak, so its Hessian "
                "is not its curvature. Pass LogDensity(function, sample=...), with a function that "
                "draws targets, to get the Fisher information in its place."
            )
        unit = xp.where(unit > 0, unit, xp.ones_like(unit))
        scaled = found / unit[:, None] / unit
        scaled = (scaled + transpose(scaled)) / 2
        least = ops.eigh(ops.constant(scaled))[0][..., 0]
        sound = least >= -32 * shape[-1] * epsilon(least)
        if call.reads(sound) and not bool(xp.all(sound)):
            raise InvalidValueError(
                f"The Hessian of the negative log density is not positive semidefinite in "
                f"{int(xp.sum(~sound))} of {math.prod(sound.shape)} rows, so it gives no "
                "posterior. Pass LogDensity(function, sample=...), with a function that draws "
                "targets, to get the Fisher information in its place. If the density is "
                "log-concave, check that the function is no loss, and use float64."
            )
        root = unit[:, None] * symmetric_root(scaled)
        return nan_unless((sound & smooth)[..., None, None], root)

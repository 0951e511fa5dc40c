"""A likelihood that is given as a log density, whose curvature a framework derives."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, Generic, Self, cast

from bnncore.arrays.inputs import Call, check_integer
from bnncore.arrays.memory import chunks, reserve
from bnncore.backend import backend_of, get_backend
from bnncore.backend.records import RECORDS
from bnncore.errors import BackendError, InvalidValueError, ShapeError, warn
from bnncore.jacobians.root import Root
from bnncore.likelihoods.base import Likelihood
from bnncore.likelihoods.choice import LikelihoodLike
from bnncore.maths.linalg import add_up, diagonal, epsilon, nan_unless, transpose
from bnncore.maths.special import safe_sqrt
from bnncore.typing import A, Array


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
    def wrap(cls, given: "LikelihoodLike | Callable[[A, A], A]") -> LikelihoodLike:
        """Return a plain function as a likelihood, and a name or a likelihood as it is."""
        if isinstance(given, Likelihood | str | type) or not callable(given):
            return cast("LikelihoodLike", given)
        return cls(given)  # type: ignore[call-arg]  # the adapters' classes have defaults

    @abstractmethod
    def _differentiate(self, function: Callable[[A], A], x: A) -> A:
        """The gradient of a function that gives one number, which can be differentiated again."""

    @abstractmethod
    def _draw(self, outputs: A, seed: int) -> A:
        """Targets from `sample`, which are the same for the same `seed`."""

    def merged(self, call: Call, other: Likelihood) -> Likelihood:
        merged = super().merged(call, other)
        # A function may be a copy from another process, so only its instructions can be compared.
        functions = self.function, cast("Self", other).function
        codes = [own.__code__ for own in functions if hasattr(own, "__code__")]
        if len({(code.co_code, code.co_names, code.co_consts) for code in codes}) > 1:
            raise InvalidValueError(
                "Cannot add summaries of different log densities. Use one function for both."
            )
        return merged

    def as_constant(self) -> Self:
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

    def fisher_root(self, outputs: Array, targets: Array) -> A:
        ops, shape = backend_of(outputs), (*outputs.shape, outputs.shape[-1])
        reserve("The curvature in the outputs", shape, outputs, "Use smaller batches")
        xp, call, at = ops.xp, Call(ops, outputs.dtype, True), cast("A", outputs)
        found = self._fisher(at) if self.sample else self._hessian(at, cast("A", targets))
        found = cast("A", call.finite("The curvature of the log density", found))
        if math.prod(shape) == 0:
            return found
        # Rounding is judged against each output's largest curvature in any of the rows.
        unit = xp.sqrt(xp.max(xp.abs(xp.reshape(diagonal(found), (-1, shape[-1]))), axis=0))
        if call.reads(unit) and not bool(xp.any(unit > 0)) and not self.sample:
            warn(
                "The log density has a Hessian of 0 in every row of a batch, so these rows tell "
                "the posterior nothing. If it has a kink, as an absolute error has, pass "
                "LogDensity(function, sample=...) to get the Fisher information."
            )
        unit = xp.where(unit > 0, unit, xp.ones_like(unit))
        scaled = found / unit[:, None] / unit
        values, vectors = ops.eigh((scaled + transpose(scaled)) / 2)
        least = values[..., 0]
        sound = least >= -32 * shape[-1] * epsilon(least)
        if call.reads(sound) and not bool(xp.all(sound)):
            raise InvalidValueError(
                f"The Hessian of the negative log density is not positive semidefinite in "
                f"{int(xp.sum(~sound))} of {math.prod(sound.shape)} rows, so it gives no "
                "posterior. Pass LogDensity(function, sample=...), with a function that draws "
                "targets, to get the Fisher information in its place. If the density is "
                "log-concave, check that the function is no loss, and use float64."
            )
        lengths = safe_sqrt(xp.where(values > 0, values, xp.zeros_like(values)))
        return cast(
            "A", unit[:, None] * vectors * nan_unless(sound[..., None], lengths)[..., None, :]
        )

"""Several named outputs, each under a likelihood of its own."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call, accept
from bnncore.backend.records import record
from bnncore.errors import BnnError, ShapeError, located
from bnncore.jacobians.root import Root
from bnncore.likelihoods.base import Likelihood
from bnncore.maths.axes import with_axes
from bnncore.maths.layout import spans_of
from bnncore.maths.linalg import add_up, reshape
from bnncore.predictions.labels import Outcome, Scored, Scoring
from bnncore.typing import Array


@dataclass(frozen=True, eq=False)
class _BlockRoot(Root):
    """The `blocks` of outputs of these `widths`, each times its `scales` ``(n, 1 or c)``."""

    blocks: tuple[Root, ...]
    scales: tuple[Array, ...]
    widths: tuple[int, ...]

    def rank(self, outputs: int) -> int:
        return sum(self._ranks())

    def _ranks(self) -> list[int]:
        return [own.rank(width) for own, width in zip(self.blocks, self.widths, strict=True)]

    def directions(self, z: Array) -> Array:
        triples = zip(self.blocks, self.scales, spans_of(self._ranks()), strict=True)
        parts = [own.directions(z[..., span]) * scale[:, None, :] for own, scale, span in triples]
        return backend_of(z).xp.concat(parts, axis=-1)


@record(static=("names", "shapes", "scales"))
class Heads(Likelihood):
    """The sum of some `members`, whose outputs lie side by side as ``(n, c)``.

    Its targets are a tuple with each member's own targets and weights, as `read` gives them.

    Attributes
    ----------
    names, shapes
        Each member's key in the model's dict, and the shape of one row of its outputs.
    scales
        What divides each member's logits, or multiplies its noise, in predictions.
    """

    name: ClassVar[str] = "named outputs"
    members: tuple[Likelihood, ...]
    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    scales: tuple[float, ...]

    @property
    def spans(self) -> list[slice]:
        """Each member's columns."""
        return list(spans_of(map(math.prod, self.shapes)))

    def read(self, scoring: Scoring, targets: Any, weight: Any, rows: int, like: Array) -> Scored:
        """Check a batch's dict of targets. A row of NaN, or an ignored label, gets the weight 0."""
        if not isinstance(targets, Mapping) or targets.keys() != set(self.names):
            found = list(targets) if isinstance(targets, Mapping) else type(targets).__name__
            raise ShapeError(
                f"The targets must be a dict with the likelihood's keys {list(self.names)}, not "
                f"{found}. Mark a missing target by NaN, or a missing label by ignore_index."
            )
        parts = []
        for name, own, span in zip(self.names, self.members, self.spans, strict=True):
            try:
                shape = rows, span.stop - span.start
                parts.append(_read(own, scoring, targets[name], weight, shape, like))
            except BnnError as error:
                raise located(error, f"output {name!r}") from None
        return Scored(tuple(parts), None)  # type: ignore[arg-type]

    def _each(
        self, outputs: Array, targets: Any
    ) -> Iterator[tuple[Likelihood, Array, Array, Array]]:
        for own, span, (y, weight) in zip(self.members, self.spans, targets, strict=True):
            yield own, outputs[:, span], y, weight

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        raise NotImplementedError("Ask each member.")

    def fisher_root(self, outputs: Array, targets: Array) -> Root:
        return self.stored_root(accept(like=outputs)[0], outputs, targets)

    def stored_root(self, call: Call, outputs: Array, targets: Array) -> Root:
        parts = [
            (
                own.stored_root(call, f, y),
                call.xp.sqrt(with_axes(weight, 2) / own.curvature_scale(f)),
                f.shape[1],
            )
            for own, f, y, weight in self._each(outputs, targets)
        ]
        return _BlockRoot(*zip(*parts, strict=True))

    def totals(
        self, call: Call[Array], outputs: Array, targets: Array, weight: Array | None
    ) -> Array:
        terms = []
        for own, f, y, w in self._each(outputs, targets):
            if w.ndim > 1:  # each output is a row of its own
                f, y, w = reshape(f, (-1, 1)), reshape(y, (-1, 1)), reshape(w, (-1,))
            sums = own.totals(call, f, y, w)
            terms.append(call.xp.stack([sums[0], -own.log_likelihood(sums, True), 0 * sums[0]]))
        return add_up(terms)


def _read(
    own: Likelihood, scoring: Scoring, given: Any, weight: Any, shape: tuple[int, int], like: Array
) -> tuple[Array, Array]:
    call, (y, weight) = accept(targets=given, sample_weight=weight, like=like)
    xp, y = call.xp, call.ops.constant(y)
    if tuple(y.shape[:1]) != shape[:1]:
        raise ShapeError(f"targets has shape {tuple(y.shape)}, but there are {shape[0]} rows.")
    missing = xp.all(xp.isnan(reshape(y, (shape[0], -1))), axis=1)
    # Any known row can stand in for a missing one. Without one, 1 is in most supports.
    first = xp.take(y, xp.argmax(xp.astype(xp.logical_not(missing), y.dtype))[None], axis=0)
    is_soft = own.takes_logits and not own.is_separable and tuple(y.shape) == shape
    first = xp.where(xp.all(missing), xp.full_like(first, 1 / shape[1] if is_soft else 1), first)
    y = xp.where(with_axes(missing, y.ndim), first, y)
    outcome = Outcome(own.check_targets, own.takes_logits, own.is_separable)
    y, weight = (scoring if own.takes_logits else Scoring()).read(
        call, "targets", y, weight, shape, outcome
    )
    seen = xp.astype(xp.logical_not(missing), y.dtype)
    return y, seen if weight is None else weight * with_axes(seen, weight.ndim)

"""A sample of labelled rows, drawn in one pass and in bounded memory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

from bnncore.backend import backend_of
from bnncore.backend.registry import numpy
from bnncore.backend.transfer import move_like
from bnncore.errors import InvalidValueError
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.factored import DirectJacobian, FactoredJacobian
from bnncore.likelihoods.base import Likelihood
from bnncore.likelihoods.logits import LogitLikelihood
from bnncore.likelihoods.roots import DenseRoot
from bnncore.maths.sequences import golden_sequence
from bnncore.posterior.run import Jacobians, Labelled, Run
from bnncore.typing import Array, HostArray

_ROWS, _ENTRIES = 2000, 2**25
_PER_OUTPUT = 4  # an output is worked on in float64, with temporaries
TRACED = (
    "The default prior and noise are chosen by reading the data, which a tracer hides. Pass "
    'prior_precision= and, for "regression", noise_variance=.'
)


class Rows(NamedTuple):
    """`outputs` ``(n, t, c)``, `targets` ``(n, t, 1 or c)`` and `weight` ``(n, t)``, on the host.

    A row has a place in ``[0, 1)``, a loss of at most 1, and stands for so many `copies`.
    """

    outputs: HostArray
    targets: HostArray
    weight: HostArray
    place: HostArray
    loss: HostArray
    copies: HostArray

    def take(self, index: Any) -> "Rows":
        return Rows(*(x[index] for x in self))


class Source(Protocol):
    """What is held of some rows, so that their Jacobians can be taken later."""

    @property
    def entries(self) -> int:
        """The numbers that it holds for each row."""

    @property
    def form(self) -> object:
        """Sources of one form can be joined, up to `most` rows."""

    @property
    def most(self) -> int: ...
    def take(self, rows: HostArray) -> Self: ...
    def join(self, others: Sequence[Self]) -> Self: ...
    def along(
        self, outputs: HostArray, directions: HostArray, like: Array | None
    ) -> Iterator[Jacobians]:
        """Run by run, the Jacobians of `directions` ``(n, k, t, c)`` in the rows' `outputs`.

        With `like`, they are those of the posterior's layers and lie beside that array. Otherwise
        they are those of the kernel's layers, on any backend.
        """


def _changed(jacobian: Jacobian, change: Callable[..., Array], *others: Jacobian) -> Jacobian:
    """A Jacobian whose fields are arrays by row, with a `change` of each and of the `others`'."""
    names = [name for name, x in vars(jacobian).items() if hasattr(x, "shape")]
    changes = {name: change(*(getattr(x, name) for x in (jacobian, *others))) for name in names}
    return replace(jacobian, **changes)  # type: ignore[type-var]


def on_host(jacobian: Jacobian) -> Jacobian:
    return _changed(jacobian, lambda x: backend_of(x).to_host(x))


@dataclass(frozen=True)
class KnownJacobians:
    """A `Source` that holds the rows' own Jacobians."""

    by_layer: Jacobians
    most = 2**31

    @property
    def form(self) -> tuple[tuple[int, ...], ...]:
        fields = (x for own in self.by_layer.values() for x in vars(own).values())
        return tuple(tuple(x.shape[1:]) for x in fields if hasattr(x, "shape"))

    @property
    def entries(self) -> int:
        return sum(map(math.prod, self.form))

    def take(self, rows: HostArray) -> "KnownJacobians":
        pairs = self.by_layer.items()
        return KnownJacobians({k: _changed(on_host(own), lambda x: x[rows]) for k, own in pairs})

    def join(self, others: Sequence["KnownJacobians"]) -> "KnownJacobians":
        def joined(name: str) -> Jacobian:
            rest = (other.by_layer[name] for other in others)
            return _changed(self.by_layer[name], lambda *x: numpy().concatenate(x), *rest)

        return KnownJacobians({name: joined(name) for name in self.by_layer})

    def along(
        self, outputs: HostArray, directions: HostArray, like: Array | None
    ) -> Iterator[Jacobians]:
        def turned(own: Jacobian) -> Jacobian:
            given = directions.astype(own.like.dtype)
            if isinstance(own, DirectJacobian):
                own = FactoredJacobian(own.a, given)
            else:
                own = own.scaled(DenseRoot(given[:, :, 0].mT))
            return own if like is None else _changed(own, lambda x: move_like(x, like))

        yield {name: turned(own) for name, own in self.by_layer.items()}


class Piece(NamedTuple):
    source: Source
    rows: Rows

    def take(self, index: HostArray) -> "Piece":
        return Piece(self.source.take(index), self.rows.take(index))


def _losses(likelihood: LogitLikelihood, outputs: Array, targets: Array, rows: int) -> Array:
    logs = likelihood._label_log_probs(outputs, targets)
    return -backend_of(logs).xp.reshape(logs, (rows, -1))


class Sample(ABC):
    """An even share of all rows and, for classes, a larger share of those with a high loss.

    A classifier's errors come from its few hard rows, which an even share would mostly miss.
    """

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood = likelihood
        self.clear()

    @abstractmethod
    def hold(self, run: Run) -> Source:
        """What would be held of all of a run's rows."""

    def clear(self) -> None:
        self._pieces, self._held, self.count = list[Piece](), 0, 0
        self._bounds, self.widths = (1.0, 0.0), set[int]()
        self.limit, self.has_positions = _ROWS, False

    def add(self, labelled: Labelled) -> None:
        """Offer some rows. Those of weight 0 are no observations."""
        np, (run, targets, given), n = numpy(), labelled, labelled.run.shape[0]
        ops = backend_of(run.outputs)
        if not (ops.readable(run.outputs) and ops.readable(targets)):
            raise InvalidValueError(TRACED)
        if n == 0:
            return
        shape = n, math.prod(run.outputs.shape[:-1]) // n, run.outputs.shape[-1]
        self.widths.add(shape[2])
        self.has_positions |= shape[1] > 1
        weight = np.ones((n, 1)) if given is None else ops.to_host(given).reshape(n, -1)
        weight, loss = np.broadcast_to(weight, shape[:2]), np.zeros(n)
        if self.likelihood._level == "temperature":
            losses = ops.speculate(_losses, self.likelihood, run.outputs, targets, rows=n)
            by_label = ops.to_host(losses).reshape(*shape[:2], -1) * (weight > 0)[..., None]
            loss = np.minimum(by_label.sum((1, 2), dtype=float), 1)
        seen, source = weight.any(1), self.hold(run)
        place = golden_sequence(self.count + 1, n)[np.cumsum(seen) - 1]
        room = _ENTRIES // (source.entries + _PER_OUTPUT * math.prod(shape[1:]))
        self.count, self.limit = self.count + int(seen.sum()), min(self.limit, max(room, 3))
        if (index := np.flatnonzero(seen & (place <= self._chance(loss, self._bounds)))).size:
            outputs, labels = (
                ops.to_host(x).reshape(*shape[:2], -1) for x in (run.outputs, targets)
            )
            rows = Rows(outputs, labels, weight, place, loss, np.ones(n))
            self._pieces.append(Piece(source, rows).take(index))
            self._held += index.size
        if self._held > 1.5 * self.limit:
            self._bounds = self._bounds_for(self.limit, 0.5)
            self._pieces = self._within(self._bounds)
            self._held = sum(len(piece.rows.place) for piece in self._pieces)

    @staticmethod
    def _chance(loss: HostArray, bounds: tuple[float, float]) -> HostArray:
        return numpy().clip(loss * bounds[1], bounds[0], 1)

    def _bounds_for(self, limit: int, share: float) -> tuple[float, float]:
        """The chance of any row, and that for each unit of loss, which keep about `limit` rows.

        That `share` of them are kept for their loss.
        """
        np = numpy()
        if self.count <= limit:
            return 1.0, 0.0
        place, loss = (np.concatenate([piece.rows[k] for piece in self._pieces]) for k in (3, 4))
        ranks = np.sort(place[loss > 0] / np.maximum(loss[loss > 0], 1e-300))
        hard = min(int(share * limit), len(ranks))
        even = np.sort(place)[min(limit - hard, len(place)) - 1]
        factor = ranks[hard - 1] * (1 + 1e-9) if hard else 0.0
        if self._bounds[0] < 1:  # rows beyond the earlier bounds are gone
            return min(even, self._bounds[0]), min(factor, self._bounds[1])
        return even, factor

    def _within(self, bounds: tuple[float, float]) -> list[Piece]:
        masks = (p.rows.place <= self._chance(p.rows.loss, bounds) for p in self._pieces)
        pairs = zip(self._pieces, masks, strict=True)
        return [p if mask.all() else p.take(mask.nonzero()[0]) for p, mask in pairs if mask.any()]

    def drawn(self, limit: int, hard: float = 0.0) -> Iterator[Piece]:
        """At most about so many rows, with their `copies`, joined into as few pieces as may be.

        The share `hard` of them are drawn for their loss.
        """
        np, bounds = numpy(), self._bounds_for(max(3, min(limit, self.limit)), hard)
        groups, most = (
            dict[object, list[Piece]](),
            max((p.source.most for p in self._pieces), default=1),
        )
        for piece in self._within(bounds):
            form = type(piece.source), piece.source.form, *(x.shape[1:] for x in piece.rows)
            groups.setdefault(form, []).append(piece)
        for first, *others in groups.values():
            columns = zip(first.rows, *(piece.rows for piece in others), strict=True)
            rows = Rows(*map(np.concatenate, columns))
            rows = rows._replace(copies=1 / self._chance(rows.loss, bounds))
            whole = Piece(first.source.join([piece.source for piece in others]), rows)
            for start in range(0, len(rows.place), most):
                yield whole.take(np.arange(start, min(start + most, len(rows.place))))

"""A network's predictions, from exact Jacobians or from weight draws that are pushed forward."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias, cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept, check_integer
from bnncore.backend.memory import CHUNK, chunks, reserve
from bnncore.backend.progress import progress_bar
from bnncore.backend.transfer import map_arrays
from bnncore.errors import BnnError, InvalidValueError, ShapeError, located
from bnncore.factors.spectral import Axes, SpectralFactor
from bnncore.jacobians.base import DenseJacobian
from bnncore.jacobians.joined import JoinedJacobian
from bnncore.likelihoods.base import Moments
from bnncore.likelihoods.temperature import tempered
from bnncore.maths.axes import move_axis
from bnncore.maths.layout import Layout
from bnncore.maths.linalg import concat
from bnncore.networks.alignment import tokens_in
from bnncore.networks.fitting import EMPTY_LOADER
from bnncore.networks.functions import read_inputs
from bnncore.networks.heads import Head
from bnncore.networks.passes import OUTPUTS_AT_ONCE, NetworkRun, explain, runs
from bnncore.networks.stream import inputs_of
from bnncore.networks.tap import Tap
from bnncore.posterior import predictive
from bnncore.posterior.approximation import LaplaceApproximation
from bnncore.posterior.run import KnownRun
from bnncore.posterior.slow import SlowWork
from bnncore.predictions.base import Prediction, in_layout
from bnncore.predictions.classes import ClassPrediction
from bnncore.typing import A, Array, Rng

_Part: TypeAlias = tuple[tuple[Moments, ...], Array | None]  # with any tokens
_DRAWS = "draws"
_QUICKER = (
    "predict(x, weight_samples=8, rng=0) estimates every variance in a few forward passes. To keep "
    "only some outputs, fit with output_position= or output_classes=."
)


def _pushed(found: Iterable[NetworkRun], offsets: Sequence[Array]) -> Iterator[KnownRun]:
    """The runs of a model whose only parameters are the shares of these weight `offsets`."""
    for run in found:
        xp, classes, parts = backend_of(run.outputs).xp, run.outputs.shape[-1], []
        for own in offsets:
            for some in run.vectors_at_once(own.shape[0]):
                changes = xp.reshape(run.times(own[some, :]), (some.stop - some.start, -1, classes))
                parts.append(DenseJacobian(move_axis(changes, 0, -1)))
        # Each position becomes a row, so that a long row is worked on in small pieces.
        outputs = xp.reshape(run.outputs, (-1, classes))
        yield KnownRun(outputs, run.shape, {_DRAWS: JoinedJacobian(parts)})


def _offsets(posterior: LaplaceApproximation[A], count: int, rng: Rng) -> tuple[list[A], Rng]:
    """So many draws of the weights less their mean, in some parts, and what is left of `rng`."""
    if rng is None:
        raise InvalidValueError(
            "weight_samples= needs rng=: an integer seed, a generator or a key."
        )
    mean = posterior.mean
    reserve("The draws", (count, mean.shape[0]), mean, "Use fewer weight_samples")
    slices = list(chunks(count, mean.shape[0], 40 * CHUNK))  # each has temporaries of its size
    rng, *streams = backend_of(mean).streams(rng, 1 + len(slices), mean)
    pairs = zip(slices, streams, strict=True)
    return [posterior._offsets(some.stop - some.start, own) for some, own in pairs], rng


def _least(head: Head, moments: Moments) -> Moments:
    """The `moments` with no more than the prediction will hold. Its work is done batch by batch."""
    own, (mean, variance, centred, covariance, averages) = head.likelihood, moments
    centred = tempered(centred, head.temperature)
    averages = averages or cast(Any, own._averages(mean, centred))
    rest: Any = None if centred is variance or own._level == "temperature" else centred
    found = mean, variance, rest, averages
    if head.is_vector:
        found = map_arrays(cast(Any, lambda x: x[:, 0, ...]), found)
    return Moments(*found[:3], covariance, found[3])


@dataclass
class Request:
    """The options of `NetworkLaplace.predict`, for some `heads` of a posterior."""

    posterior: LaplaceApproximation[Any]
    tap: Tap
    heads: Sequence[Head]
    joint: bool
    samples: int | None
    weight_samples: int | None
    rng: Rng

    def __post_init__(self) -> None:
        self.offsets: list[Array] = []
        if self.weight_samples is None:
            self.layout = self.posterior.summary.layout
            self.factors = self.posterior._smooth_factors(self.samples)
            return
        # The covariance is then sum v v' / count, over the draws v.
        count, mean = check_integer("weight_samples", self.weight_samples), self.posterior.mean
        self.offsets, self.rng = _offsets(self.posterior, count, self.rng)
        ops = backend_of(mean)
        shares = ops.xp.full((count,), 1 / count, dtype=mean.dtype, device=ops.device(mean))
        self.layout = Layout((((_DRAWS, count),),))
        self.factors = [(SpectralFactor(Axes(1 / shares), shares),)]

    def _moments(self, head: Head, inputs: object, tracked: bool) -> Moments:
        tap, at_once = head.view(self.tap), 2 if self.offsets else OUTPUTS_AT_ONCE
        is_one_run = self.joint or (self.offsets and tap.readout.whole)
        found: Iterable[Any] = runs(
            tap, inputs, None if is_one_run else at_once, tracked, SlowWork(_QUICKER)
        )
        found = _pushed(found, self.offsets) if self.offsets else found
        takes_samples = head.likelihood.takes_logits or not any(
            x.likelihood.takes_logits for x in self.heads
        )
        samples = self.samples if takes_samples else None
        options = self.joint, samples, self.rng, head.temperature
        moments = predictive.moments(head.likelihood, self.layout, self.factors, found, *options)
        explain(tap, inputs, "The predictive variance", moments.variance)
        return _least(head, moments)

    def batch(self, x: object) -> _Part:
        """The moments of each head for one batch of inputs."""
        tap, readout, tracked = self.tap, self.tap.readout, self.tap.tracks(x)
        with tap.evaluating():
            inputs = read_inputs(tap, x)
            moments = tuple(self._moments(head, inputs, tracked) for head in self.heads)
        causal = tap._is_causal or (readout.shift_labels and readout.own_shifts)
        return moments, tokens_in(inputs, tuple(moments[0].mean.shape)) if causal else None

    def loader(self, batches: Any, progress: bool) -> _Part:
        """The same for all rows of some `batches`, of which one is held at a time."""
        if self.joint:
            raise InvalidValueError("joint=True needs all rows at once. Pass one batch of inputs.")
        parts = []
        for index, batch in enumerate(progress_bar(batches, "Predicting", progress)):
            if self.rng is not None:
                self.rng = backend_of(like := self.posterior.mean).streams(self.rng, 2, like)[1]
            try:
                parts.append(self.batch(inputs_of(self.tap, batch)))
            except BnnError as error:
                raise located(error, f"batch {index}") from None
            # Joined as a binary counter carries, since many small arrays would fragment the heap.
            if carries := (index ^ (index + 1)).bit_length() - 1:
                parts[-carries - 1 :] = [_joined(parts[-carries - 1 :])]
        if not parts:
            raise ShapeError(EMPTY_LOADER)
        self.tap.require_unchanged()
        return cast("_Part", _joined(parts))


def _joined(parts: Sequence[Any]) -> Any:
    """Nested tuples of arrays by row, joined."""
    if isinstance(first := parts[0], tuple):
        return getattr(first, "_make", tuple)(map(_joined, zip(*parts, strict=True)))
    if first is not None and len(shapes := {tuple(x.shape[1:]) for x in parts}) > 1:
        raise ShapeError(
            f"The batches' outputs have rows of the shapes {sorted(shapes)[:4]}. Pad them to one "
            "length, or predict each batch by itself."
        )
    return None if first is None else concat(parts, axis=0)


def finish(
    tap: Tap, head: Head, moments: Moments, tokens: Array | None, noise: Any
) -> Prediction[Any]:
    """The prediction of a `head`, under the caller's `noise` if they gave one."""
    call, (noise,) = accept(noise_variance=noise, like=moments.mean)
    if moments.centred_variance is None:
        moments = moments._replace(centred_variance=moments.variance)
    shape, readout = tuple(moments.mean.shape), tap.readout
    predict = partial(head.likelihood.predict, call, moments)
    prediction = in_layout(predict, noise, len(shape), readout.scoring.axis(shape))
    if not isinstance(prediction, ClassPrediction):
        return prediction
    _, (tokens,) = accept(tokens=None if prediction.binary else tokens, like=moments.mean)
    return replace(
        prediction,
        ignore_index=readout.ignore_index,
        shift_labels=readout.shift_labels,
        tokens=tokens,
    )

"""A network's predictions, from exact Jacobians or from weight draws that are pushed forward."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept, check_integer
from bnncore.backend.memory import CHUNK, chunks, reserve
from bnncore.errors import InvalidValueError
from bnncore.factors.spectral import Axes, SpectralFactor
from bnncore.jacobians.base import DenseJacobian
from bnncore.jacobians.joined import JoinedJacobian
from bnncore.likelihoods.base import Moments
from bnncore.maths.axes import move_axis
from bnncore.maths.layout import Layout
from bnncore.networks.alignment import tokens_in
from bnncore.networks.functions import draw_offsets, read_inputs
from bnncore.networks.passes import OUTPUTS_AT_ONCE, NetworkRun, explain, runs
from bnncore.networks.tap import Tap
from bnncore.posterior import predictive
from bnncore.posterior.approximation import LaplaceApproximation
from bnncore.posterior.run import KnownRun
from bnncore.posterior.slow import SlowWork
from bnncore.predictions.base import Prediction, in_layout
from bnncore.predictions.classes import ClassPrediction
from bnncore.typing import A, Array, ArrayLike, Rng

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


def _from_draws(
    posterior: LaplaceApproximation[A],
    found: Iterable[NetworkRun],
    count: int,
    joint: bool,
    samples: int | None,
    rng: Rng,
) -> Moments:
    """The moments under the covariance ``sum v v' / count`` of so many draws ``v``."""
    if rng is None:
        raise InvalidValueError(
            "weight_samples= needs rng=: an integer seed, a generator or a key."
        )
    mean, ops = posterior.mean, backend_of(posterior.mean)
    reserve("The draws", (count, mean.shape[0]), mean, "Use fewer weight_samples")
    slices = list(chunks(count, mean.shape[0], 16 * CHUNK))  # each has temporaries of its size
    rng, *streams = ops.streams(rng, 1 + len(slices), mean)
    pairs = zip(slices, streams, strict=True)
    offsets = [draw_offsets(posterior, some.stop - some.start, stream) for some, stream in pairs]
    shares = ops.xp.full((count,), 1 / count, dtype=mean.dtype, device=ops.device(mean))
    factor, layout = SpectralFactor(Axes(1 / shares), shares), Layout((((_DRAWS, count),),))
    likelihood = posterior.summary.likelihood
    return predictive.moments(
        likelihood,
        layout,
        [[factor]],
        _pushed(found, offsets),
        joint,
        samples,
        rng,
        posterior.temperature,
    )


def predict(
    posterior: LaplaceApproximation[A],
    tap: Tap,
    x: object,
    joint: bool,
    noise_variance: ArrayLike[A] | None,
    samples: int | None,
    weight_samples: int | None,
    rng: Rng,
) -> Prediction[A]:
    """`NetworkLaplace.predict`."""
    tap.require_unchanged()
    summary, readout = posterior.summary, tap.readout
    call, (noise,) = accept(noise_variance=noise_variance, like=posterior.mean)
    count = None if weight_samples is None else check_integer("weight_samples", weight_samples)
    tracked = tap.tracks(x)

    def found(at_once: int) -> Iterator[NetworkRun]:
        return runs(tap, inputs, None if joint else at_once, tracked, SlowWork(_QUICKER))

    with tap.evaluating():
        inputs = read_inputs(tap, x)
        if count is None:
            moments = predictive.moments(
                summary.likelihood,
                summary.layout,
                posterior._smooth_factors(samples),
                found(OUTPUTS_AT_ONCE),
                joint,
                samples,
                rng,
                posterior.temperature,
            )
        else:
            moments = _from_draws(posterior, found(2), count, joint, samples, rng)
    shape = tuple(moments.mean.shape)
    explain(tap, inputs, "The predictive variance", moments.variance)
    axis = readout.scoring.axis(shape)
    prediction = in_layout(
        partial(summary.likelihood.predict, call, posterior._tempered(moments)),
        noise,
        len(shape),
        axis,
    )
    if not isinstance(prediction, ClassPrediction):
        return prediction
    causal = tap._is_causal or (readout.shift_labels and readout.own_shifts)
    tokens = tokens_in(inputs, shape) if causal and not prediction.binary else None
    _, (tokens,) = accept(tokens=tokens, like=moments.mean)
    return replace(
        prediction,
        ignore_index=readout.ignore_index,
        shift_labels=readout.shift_labels,
        tokens=tokens,
    )

"""The loss of a batch under any likelihood, for training."""

from typing import cast

from bnncore.backend.inputs import Call, accept, same_shape
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.likelihoods.base import Likelihood
from bnncore.likelihoods.choice import LikelihoodLike, make_likelihood
from bnncore.typing import A, Array, ArrayLike


def _read(
    given: LikelihoodLike, check: bool, **named: ArrayLike[Array] | None
) -> tuple[Call[Array], Likelihood, Array, Array, Array | None]:
    """The call, the likelihood, the outputs ``(n, ..., c)``, the targets and the weights."""
    _, (outputs,) = accept(outputs=named.pop("outputs"))
    call, (targets, noise, weight) = accept(like=outputs, check=check, **named)
    if outputs.ndim == 0:
        raise ShapeError("outputs must have shape (n,) or (n, ..., c), but is one number.")
    outputs = outputs[:, None] if outputs.ndim == 1 else outputs
    likelihood = make_likelihood(call, given, noise)
    targets = likelihood.check_targets(call, "targets", targets, outputs.shape)
    if weight is None:
        return call, likelihood, outputs, targets, None
    weight = call.non_negative("sample_weight", weight)
    weight = same_shape(call.xp, "sample_weight", weight, "the rows", outputs.shape[:1])
    return call, likelihood, outputs, targets, weight


def negative_log_likelihood(
    outputs: ArrayLike[A],
    targets: ArrayLike[A],
    *,
    likelihood: LikelihoodLike,
    noise_variance: ArrayLike[A] = 1.0,
    sample_weight: ArrayLike[A] | None = None,
    check: bool = True,
) -> A:
    """Sum the negative log-likelihood of a batch, as `negative_elbo` takes it.

    It has every constant, and is the same sum that the marginal likelihood holds.

    Parameters
    ----------
    outputs
        The model's outputs, ``(n,)`` or ``(n, ..., c)``. Gradients flow through them.
    targets
        The targets, in the shape that the likelihood takes.
    likelihood
        A name or an object, as for `Summary.of`.
    noise_variance
        For ``"regression"``, one number or one per output. Gradients flow through it too.
    sample_weight
        The rows' weights, ``(n,)``.
    check
        False skips the checks that read values.

    Returns
    -------
    The loss in nats, as one number.

    Examples
    --------
    >>> float(negative_log_likelihood([0.0, 0.0], [0, 0], likelihood="poisson"))
    2.0
    """
    named = {"targets": targets, "noise_variance": noise_variance, "sample_weight": sample_weight}
    call, own, *batch = _read(likelihood, check, outputs=outputs, **named)
    return cast("A", -own.log_likelihood(own.totals(call, *batch), True))  # type: ignore[arg-type]


def negative_log_likelihood_gradient(
    outputs: ArrayLike[A],
    targets: ArrayLike[A],
    *,
    likelihood: LikelihoodLike,
    noise_variance: ArrayLike[A] = 1.0,
    sample_weight: ArrayLike[A] | None = None,
    check: bool = True,
) -> A:
    """Differentiate `negative_log_likelihood` in the outputs, for backends with no autodiff.

    Parameters
    ----------
    outputs, targets, likelihood, noise_variance, sample_weight, check
        As for `negative_log_likelihood`.

    Returns
    -------
    The gradient, in the shape of `outputs`. A NumPy or CuPy layer's ``backward`` takes it.

    Examples
    --------
    >>> negative_log_likelihood_gradient([0.0, 0.0], [0, 3], likelihood="poisson").tolist()
    [1.0, -2.0]
    """
    _, (given,) = accept(outputs=outputs)
    named = {"targets": targets, "noise_variance": noise_variance, "sample_weight": sample_weight}
    call, own, rows, checked, weight = _read(likelihood, check, outputs=given, **named)
    gradient = own.gradient(rows, checked)
    if gradient is None:
        raise InvalidValueError(
            f'"{own.name}" has no gradient. Give its class a gradient method, or differentiate '
            "negative_log_likelihood with torch or JAX."
        )
    if weight is not None:
        gradient = gradient * call.xp.reshape(weight, (rows.shape[0], *[1] * (rows.ndim - 1)))
    return cast("A", call.xp.reshape(-gradient, given.shape))

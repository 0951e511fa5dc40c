"""Functions of whole models that are built from the portable Bayesian layers."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar, cast

from array_api_compat import is_array_api_obj

from bnncore.backend.inputs import accept, check_integer, copy
from bnncore.errors import InvalidValueError
from bnncore.layers import VariationalLayer
from bnncore.layers.variational import Pass
from bnncore.likelihoods.choice import LikelihoodLike
from bnncore.maths.linalg import add_up, stack
from bnncore.predictions.base import Prediction
from bnncore.typing import A, ArrayLike, Rng

T = TypeVar("T")


def _members(x: Any) -> Iterable[object]:
    """What a container or an object holds."""
    if isinstance(x, Mapping):
        return x.values()
    if isinstance(x, list | tuple | deque | set | frozenset):
        return x
    if isinstance(x, partial):
        return x.func, x.args, x.keywords
    if hasattr(x, "__array_namespace__") or hasattr(x, "__name__"):  # or a module or a function
        return ()
    return [object.__getstate__(x)]  # its attributes and its slots


def find_layers(model: object) -> list[VariationalLayer]:
    """Each Bayesian layer in a model, once."""
    seen, pending = dict[int, object](), deque([model])  # `seen` keeps the identities taken
    while pending:
        if id(x := pending.popleft()) not in seen:
            seen[id(x)] = x
            pending.extend(_members(x))
    return [x for x in seen.values() if isinstance(x, VariationalLayer)]


def require_layers(layers: list[T]) -> list[T]:
    """Refuse a model with no Bayesian layer, whose KL of 0 would hide the mistake."""
    if not layers:
        raise InvalidValueError("model has no Bayesian layer in it.")
    return layers


def total_kl(model: object) -> Any:
    """Sum the KL divergences of all Bayesian layers in a model. A shared layer counts once.

    Parameters
    ----------
    model
        A layer, or any nesting of lists, tuples, dicts and objects that holds layers.

    Returns
    -------
    One number, as an array of the layers' backend.

    Examples
    --------
    >>> from bnn_adapters.numpy import BayesianLinear
    >>> layer = BayesianLinear(3, 2, rng=0)
    >>> bool(total_kl([layer, layer]) == layer.kl_divergence())
    True
    """
    return add_up(layer.kl_divergence() for layer in require_layers(find_layers(model)))


def set_sampling(model: T, sampling: bool) -> T:
    """Switch `sampling` in all Bayesian layers of a model, in place.

    Parameters
    ----------
    model
        A layer, or any nesting of lists, tuples, dicts and objects that holds layers.
    sampling
        Whether the layers draw their outputs, or give their mean.

    Returns
    -------
    The same model.
    """
    for layer in require_layers(find_layers(model)):
        layer.sampling = bool(sampling)
    return model


def predict_monte_carlo(
    forward: Callable[[A, Any], A],
    x: ArrayLike[A],
    *,
    rng: Rng,
    samples: int = 100,
    noise_variance: ArrayLike[A] = 0.0,
    likelihood: LikelihoodLike | None = None,
    class_axis: int = -1,
) -> Prediction[A]:
    """Predict by running a model that samples many times.

    In each pass, a Bayesian layer draws its weights once, whether its sampling is on or off, and
    keeps them however often it is called. In JAX, the passes run with ``jit`` disabled.

    Parameters
    ----------
    forward
        The model, which is called as ``forward(x, rng)`` with an independent stream each time.
    x
        The inputs, of shape ``(n, ...)``. Each pass gets a copy.
    rng
        An integer seed, or the backend's own generator or key.
    samples
        The number of passes, which is at least 2.
    noise_variance
        The variance of the observation noise, as a number or an array that broadcasts to the
        outputs. The prediction keeps it apart from the model's variance.
    likelihood
        A name or an object, as for ``fit_laplace``. The prediction is then the equal mixture of
        that likelihood over the passes. Only ``"regression"`` takes a `noise_variance`.
    class_axis
        The axis of the outputs that the `likelihood` takes for their last, as in ``fit_laplace``.

    Returns
    -------
    A `Prediction` with the mean and the variance of the passes, in the shape of the outputs.
    Without a likelihood it is Gaussian, and for classes it is a `ClassPrediction`.

    Examples
    --------
    >>> from bnn_adapters.numpy import BayesianLinear
    >>> layer = BayesianLinear(3, 2, rng=0)
    >>> predict_monte_carlo(lambda x, rng: layer(x, rng=rng), [[1, 2, 3]], rng=0).variance.shape
    (1, 2)
    """
    call, (like,) = accept(x=x)
    ops, inputs = call.ops, cast("A", x) if is_array_api_obj(x) else like  # tokens stay integers
    streams = ops.streams(rng, 2 * check_integer("samples", samples, 2), like)
    # A model may write to its inputs, and return the same buffer each time.
    draws = stack(
        [
            copy(Pass(own, ops._lasting()).run(forward, ops.xp.astype(inputs, inputs.dtype), given))
            for own, given in zip(streams[::2], streams[1::2], strict=True)
        ]
    )
    return Prediction.from_draws(
        draws, noise_variance, likelihood=likelihood, class_axis=class_axis
    )

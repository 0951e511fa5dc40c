"""The portable layers of variational inference."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept, check_integer, check_number, same_shape
from bnncore.errors import InvalidValueError
from bnncore.layers.base import Layer, zero_of
from bnncore.maths import variational
from bnncore.maths.linalg import add_up
from bnncore.typing import A, ArrayLike, Device, DType, Rng

T = TypeVar("T")


class Pass:
    """One run of a model, in which each layer keeps the weights that it drew first.

    An array `lasts` unless it belongs to a trace that the model itself began.
    """

    def __init__(self, rng: Rng, lasts: Callable[[Any], bool]) -> None:
        self.rng, self.lasts = rng, lasts
        self.weights: dict[tuple[int, ...], tuple[Any, Any]] = {}

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        """Call `function` as this pass. Other threads see nothing of it."""
        token = _PASS.set(self)
        try:
            return function(*arguments)
        finally:
            _PASS.reset(token)


_PASS: ContextVar[Pass | None] = ContextVar("pass", default=None)


class VariationalLayer(Layer[A]):
    """The base of the layers whose weights and bias are each ``N(mu, softplus(rho)^2)``."""

    parameter_names = ("w_mu", "w_rho", "b_mu", "b_rho")
    w_mu: A
    w_rho: A
    b_mu: A | None
    b_rho: A | None
    prior_sigma: float
    sampling: bool

    def _mu_and_rho(self) -> dict[str, list[A]]:
        pairs = {"w": (self.w_mu, self.w_rho), "b": (self.b_mu, self.b_rho)}
        return {k: accept(mu=mu, rho=rho)[1] for k, (mu, rho) in pairs.items() if mu is not None}

    def _outputs(
        self,
        arrays: Sequence[A],
        rng: Rng,
        noise: ArrayLike[A] | None,
        apply: variational.Affine[A] = variational.affine,
        apply_to_variances: variational.Affine[A] = variational.affine,
    ) -> A:
        """The outputs of the map `apply`. `arrays` are the inputs and the four parameters."""
        (x, w_mu, w_rho, b_mu, b_rho), ops, held = arrays, backend_of(arrays[0]), _PASS.get()
        lasts = held is not None and held.lasts(-w_mu)
        if held and not lasts and rng is None:
            raise InvalidValueError(
                "Inside a trace of the model's own, such as jax.checkpoint, predict_monte_carlo "
                "needs the layer to be called with rng=."
            )
        if held is None and not self.sampling:
            return apply(x, w_mu, b_mu)
        if held is None and (noise is not None or not variational.has_positions(x, w_mu)):
            deviation = variational.output_deviation(x, w_rho, b_rho, apply_to_variances)
            return variational.reparameterised_draw(apply(x, w_mu, b_mu), deviation, rng, noise)
        # A trace is reused in later passes, so it must draw from its own key, and keep to itself.
        own = list(self.parameters().values())
        kept = held.weights if held and (lasts or not held.lasts(own[0])) else {}
        if (key := tuple(map(id, own))) not in kept:
            if held and lasts:
                held.rng, rng = ops.streams(held.rng, 2, w_mu)
            first, second = ops.streams(rng, 2, w_mu)
            weight = variational.weight_draw(w_mu, w_rho, first)
            bias = None if b_mu is None else variational.weight_draw(b_mu, b_rho, second)
            kept[key] = (weight, bias), own  # which keeps their identities taken
        return apply(x, *kept[key][0])

    def kl_divergence(self) -> A:
        """Compute the KL divergence of the weights and the bias from ``N(0, prior_sigma^2)``.

        Returns
        -------
        The sum over all of them, as one number.
        """
        return add_up(
            variational.weight_kl(mu, rho, self.prior_sigma)
            for mu, rho in self._mu_and_rho().values()
        )

    def kl_gradients(self) -> dict[str, A]:
        """Compute the gradients of `kl_divergence`, in closed form.

        Returns
        -------
        The gradients by parameter name, each in the shape of its parameter.
        """
        gradients = {}
        for key, (mu, rho) in self._mu_and_rho().items():
            pair = variational.weight_kl_gradients(mu, rho, self.prior_sigma)
            gradients[f"{key}_mu"], gradients[f"{key}_rho"] = pair
        return gradients


class BayesianLinear(VariationalLayer[A]):
    """A linear layer whose weights are independent, and each ``N(w_mu, softplus(w_rho)^2)``.

    For a matrix it draws the outputs of each row, which is the local reparameterisation of Kingma,
    Salimans and Welling (2015). With more axes it draws the weights, since the positions of a row
    share them.

    Parameters
    ----------
    in_features, out_features
        The sizes of the last axis of the inputs and of the outputs.
    prior_sigma
        The standard deviation of the prior ``N(0, prior_sigma^2)`` on each weight.
    bias
        Whether the layer has a bias.
    dtype, device
        Those of the parameters. The defaults are the backend's.
    rng
        An integer seed, or the backend's own generator or key. It draws the initial means from
        ``N(0, 1 / in_features)``.

    Attributes
    ----------
    w_mu, w_rho
        The parameters of the weights, of shape ``(out_features, in_features)``.
    b_mu, b_rho
        The parameters of the bias, of shape ``(out_features,)``, or None without a bias.
    sampling
        Whether the layer draws its outputs, or gives their mean. It starts as True.

    Examples
    --------
    >>> layer = BayesianLinear(3, 2, rng=0)
    >>> layer([[1.0, 2.0, 3.0]], rng=1).shape
    (1, 2)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        prior_sigma: float = 1.0,
        *,
        bias: bool = True,
        dtype: DType = None,
        device: Device = None,
        rng: Rng = None,
    ) -> None:
        self.in_features = check_integer("in_features", in_features)
        self.out_features = check_integer("out_features", out_features)
        self.prior_sigma = check_number("prior_sigma", prior_sigma, above=0)
        self.sampling = True
        like: A = zero_of(self.backend, dtype, device)
        self.w_mu, self.w_rho, self.b_mu, self.b_rho = variational.initial_parameters(
            (self.out_features, self.in_features), bias, rng, like
        )

    def _accept(self, x: ArrayLike[A]) -> tuple[Callable[[A], A], list[A]]:
        """A function that narrows a result, and `x` with the four parameters in working dtype."""
        named = {name: getattr(self, name) for name in self.parameter_names}
        call, arrays = accept(check=True, like=self.w_mu, x=x, **named)
        variational.check_width(arrays[0], self.in_features)
        return call.result, arrays

    def forward(self, x: ArrayLike[A], *, rng: Rng = None, noise: ArrayLike[A] | None = None) -> A:
        """Draw the outputs while `sampling` is true, and otherwise compute their mean.

        Parameters
        ----------
        x
            The inputs, of shape ``(..., in_features)``.
        rng
            An integer seed, or the backend's own generator or key, for the draw.
        noise
            Standard normal numbers in the shape of the outputs, which move each output by itself.

        Returns
        -------
        The outputs, of shape ``(..., out_features)``.
        """
        result, arrays = self._accept(x)
        return result(self._outputs(arrays, rng, noise))

    def __call__(self, x: ArrayLike[A], *, rng: Rng = None, noise: ArrayLike[A] | None = None) -> A:
        return self.forward(x, rng=rng, noise=noise)

    def backward(
        self, x: ArrayLike[A], upstream: ArrayLike[A], *, noise: ArrayLike[A] | None = None
    ) -> tuple[dict[str, A], A]:
        """Pass a loss's gradient back through the layer, in closed form.

        Parameters
        ----------
        x
            The inputs, of shape ``(..., in_features)``.
        upstream
            The loss's gradient in the outputs, of shape ``(..., out_features)``.
        noise
            The noise that `forward` was given. It is required while `sampling` is true.

        Returns
        -------
        The gradients in the parameters, by name, and the gradient in `x`.
        """
        _, (x, w_mu, w_rho, _, b_rho) = self._accept(x)
        call, (upstream,) = accept(upstream=upstream, like=x)
        shape = (*x.shape[:-1], self.out_features)
        upstream = same_shape(call.xp, "upstream", upstream, "the layer's output", shape)
        if self.sampling and noise is None:
            raise InvalidValueError("backward needs the noise= that forward was given.")
        noise = noise if self.sampling else call.xp.zeros_like(upstream)
        noise = variational.standard_noise(upstream, None, noise)
        return variational.linear_gradients(x, w_mu, w_rho, b_rho, noise, upstream)


class GaussianLikelihood(Layer[A]):
    """A loss for Gaussian noise, whose standard deviation ``sigma = exp(log_sigma)`` is learnt.

    Parameters
    ----------
    init_log_sigma
        The initial value of the parameter ``log_sigma``.
    full
        Whether the loss includes the constant ``log(2 pi) / 2`` of each element.
    dtype, device
        Those of the parameter. The defaults are the backend's.

    Examples
    --------
    >>> float(GaussianLikelihood(0.0)([1.0, 2.0], [1.0, 4.0]))
    2.0
    """

    parameter_names = ("log_sigma",)

    def __init__(
        self,
        init_log_sigma: float = -2.0,
        *,
        full: bool = False,
        dtype: DType = None,
        device: Device = None,
    ) -> None:
        self.full = full
        zero: A = zero_of(self.backend, dtype, device)
        self.log_sigma = zero + check_number("init_log_sigma", init_log_sigma)

    def forward(self, preds: ArrayLike[A], target: ArrayLike[A], *, check: bool = True) -> A:
        """Compute the negative log-likelihood of the targets.

        Parameters
        ----------
        preds
            The model's outputs, of any shape.
        target
            The targets, in the shape of `preds`. A column and a vector mean the same.
        check
            Whether to refuse NaN and infinity in `target`.

        Returns
        -------
        The sum of ``(target - preds)^2 / (2 sigma^2) + log sigma`` over all elements.
        """
        return variational.likelihood_loss(preds, target, self.log_sigma, self.full, check)

    def __call__(self, preds: ArrayLike[A], target: ArrayLike[A], *, check: bool = True) -> A:
        return self.forward(preds, target, check=check)

    def backward(self, preds: ArrayLike[A], target: ArrayLike[A]) -> tuple[dict[str, A], A]:
        """Compute the gradients of the loss, in closed form.

        Parameters
        ----------
        preds
            The model's outputs, of any shape.
        target
            The targets, in the shape of `preds`. A column and a vector mean the same.

        Returns
        -------
        The gradients in the parameters, by name, and the gradient in `preds`.
        """
        log_sigma, preds = variational.likelihood_gradients(preds, target, self.log_sigma)
        return {"log_sigma": log_sigma}, preds

    def get_noise_sigma(self) -> float:
        """Read the standard deviation of the noise.

        Returns
        -------
        ``exp(log_sigma)``, as a Python number.
        """
        return math.exp(float(backend_of(self.log_sigma).to_host(self.log_sigma)))

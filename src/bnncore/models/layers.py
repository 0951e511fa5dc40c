"""The portable layers: plain objects that hold parameters and call the mathematics."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from bnncore.arrays.inputs import accept, check_integer, check_number, copy, same_shape
from bnncore.arrays.transfer import move_like
from bnncore.backend import ask, backend_of, get_backend
from bnncore.errors import InvalidValueError
from bnncore.likelihoods.prediction import Prediction
from bnncore.maths import variational
from bnncore.models.pbp.network import check_sizes, forward_moments, initial_moments
from bnncore.typing import Array

T = TypeVar("T")


def _blank(backend: str, dtype: Any, device: Any) -> Array:
    """A zero with that dtype and device, to make others like it."""
    ops = get_backend(backend)
    return ops.from_host(
        0.0, ops.default_float() if dtype is None else dtype, ops.find_device(device)
    )


class Layer:
    """A holder of parameters. A subclass names the `backend` whose arrays it makes."""

    backend: ClassVar[str] = "numpy"
    parameter_names: ClassVar[tuple[str, ...]] = ()

    def parameters(self) -> dict[str, Array]:
        """The parameters by attribute name. Assign to the attributes to change them."""
        values = {name: getattr(self, name) for name in self.parameter_names}
        return {name: value for name, value in values.items() if value is not None}


class BayesianLinear(Layer):
    """A linear layer with independent weights ``N(w_mu, softplus(w_rho)^2)``, and a bias likewise.

    `rng` draws the first means, from ``N(0, 1 / in_features)``.
    """

    parameter_names = ("w_mu", "w_rho", "b_mu", "b_rho")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        prior_sigma: float = 1.0,
        *,
        bias: bool = True,
        dtype: Any = None,
        device: Any = None,
        rng: Any = None,
    ) -> None:
        self.in_features = check_integer("in_features", in_features)
        self.out_features = check_integer("out_features", out_features)
        self.prior_sigma = check_number("prior_sigma", prior_sigma, above=0)
        self.sampling = True
        like = _blank(self.backend, dtype, device)
        _, (work,) = accept(dtype=like)
        ops = backend_of(like)
        draws = ops.normal(rng, (self.out_features, self.in_features), work)
        self.w_mu = ops.xp.astype(draws / math.sqrt(self.in_features), like.dtype)
        self.w_rho = ops.xp.full_like(self.w_mu, variational.INITIAL_RHO)
        self.b_mu = ops.xp.zeros_like(self.w_mu[:, 0]) if bias else None
        self.b_rho = ops.xp.full_like(self.b_mu, variational.INITIAL_RHO) if bias else None

    def _arrays(self, x: Any) -> tuple[Callable[[Array], Array], list[Array]]:
        named = {name: getattr(self, name) for name in self.parameter_names}
        call, arrays = accept(check=True, like=self.w_mu, x=x, **named)
        variational.check_width(arrays[0], self.in_features)
        return call.result, arrays

    def forward(self, x: Any, *, rng: Any = None, noise: Any = None) -> Array:
        """Map ``(..., in)`` to ``(..., out)``: a draw while `sampling`, and otherwise the mean.

        Give `rng`, or the standard normal `noise` itself in the output's shape.
        """
        result, (x, w_mu, w_rho, b_mu, b_rho) = self._arrays(x)
        mean = variational.affine(x, w_mu, b_mu)
        if not self.sampling:
            return result(mean)
        deviation = variational.output_deviation(x, w_rho, b_rho)
        return result(mean + deviation * variational.standard_noise(mean, rng, noise))

    def __call__(self, x: Any, *, rng: Any = None, noise: Any = None) -> Array:
        return self.forward(x, rng=rng, noise=noise)

    def backward(
        self, x: Any, upstream: Any, *, noise: Any = None
    ) -> tuple[dict[str, Array], Array]:
        """A loss's gradients in the parameters (by name) and in `x`, from that in the output.

        `noise` must be what `forward` was given.
        """
        _, (x, w_mu, w_rho, _, b_rho) = self._arrays(x)
        call, (upstream,) = accept(upstream=upstream, like=x)
        shape = (*x.shape[:-1], self.out_features)
        upstream = same_shape(call.xp, "upstream", upstream, "the layer's output", shape)
        if self.sampling and noise is None:
            raise InvalidValueError("backward needs the noise= that forward was given.")
        noise = variational.standard_noise(upstream, None, noise if self.sampling else 0 * upstream)
        return variational.linear_gradients(x, w_mu, w_rho, b_rho, noise, upstream)

    def _pairs(self) -> dict[str, list[Array]]:
        pairs = {"w": (self.w_mu, self.w_rho), "b": (self.b_mu, self.b_rho)}
        return {k: accept(mu=mu, rho=rho)[1] for k, (mu, rho) in pairs.items() if mu is not None}

    def kl_divergence(self) -> Array:
        """The summed KL divergence of weights and bias from ``N(0, prior_sigma^2)``."""
        return sum(
            variational.weight_kl(mu, rho, self.prior_sigma) for mu, rho in self._pairs().values()
        )

    def kl_gradients(self) -> dict[str, Array]:
        """The gradients of `kl_divergence`, by parameter name."""
        gradients = {}
        for key, (mu, rho) in self._pairs().items():
            pair = variational.weight_kl_gradients(mu, rho, self.prior_sigma)
            gradients[f"{key}_mu"], gradients[f"{key}_rho"] = pair
        return gradients


class GaussianLikelihood(Layer):
    """Gaussian noise with a learnable ``sigma = exp(log_sigma)``. `full` adds the constant."""

    parameter_names = ("log_sigma",)

    def __init__(
        self,
        init_log_sigma: float = -2.0,
        *,
        full: bool = False,
        dtype: Any = None,
        device: Any = None,
    ) -> None:
        self.full = full
        self.log_sigma = _blank(self.backend, dtype, device) + check_number(
            "init_log_sigma", init_log_sigma
        )

    def forward(self, preds: Any, target: Any, *, check: bool = True) -> Array:
        """The sum of ``(target - preds)^2 / (2 sigma^2) + log sigma``."""
        return variational.likelihood_loss(preds, target, self.log_sigma, self.full, check)

    def __call__(self, preds: Any, target: Any, *, check: bool = True) -> Array:
        return self.forward(preds, target, check=check)

    def backward(self, preds: Any, target: Any) -> tuple[dict[str, Array], Array]:
        """The loss's gradients in the parameters (by name) and in `preds`."""
        log_sigma, preds = variational.likelihood_gradients(preds, target, self.log_sigma)
        return {"log_sigma": log_sigma}, preds

    def get_noise_sigma(self) -> float:
        """The noise's standard deviation."""
        return math.exp(float(backend_of(self.log_sigma).to_host(self.log_sigma)))


class ProbLinear(Layer):
    """The weights' means `m` and variances `v`, ``(out, in + 1)`` with the bias last."""

    parameter_names = ("m", "v")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        dtype: Any = None,
        device: Any = None,
        *,
        rng: Any = None,
    ) -> None:
        self.in_features, self.out_features = check_sizes((in_features, out_features))
        like = _blank(self.backend, dtype, device)
        self.m, self.v = initial_moments(self.in_features, self.out_features, like, rng)


class PBPNet(Layer):
    """A ReLU network of `ProbLinear` layers that propagates means and variances.

    The default `dtype` is float64, or the backend's default float where it has none.
    """

    layer_class: ClassVar[type[ProbLinear]] = ProbLinear

    def __init__(
        self, layer_sizes: Sequence[int], dtype: Any = None, device: Any = None, *, rng: Any = None
    ) -> None:
        self.layer_sizes = check_sizes(layer_sizes)
        like = _blank(self.backend, dtype, device)
        streams = backend_of(like).streams(rng, len(self.layer_sizes) - 1, like)
        self.layers = [
            self.layer_class(inputs, outputs, dtype, device, rng=stream)
            for (inputs, outputs), stream in zip(
                itertools.pairwise(self.layer_sizes), streams, strict=True
            )
        ]

    def forward_moments(self, x: Any) -> tuple[Array, Array]:
        """The outputs' ``(mean, variance)``, each ``(batch, out)``, for `x` ``(batch, in)``."""
        return forward_moments(
            [(layer.m, layer.v) for layer in self.layers], move_like(x, self.layers[0].m)
        )

    def __call__(self, x: Any) -> tuple[Array, Array]:
        return self.forward_moments(x)

    def set_moments(self, moments: Sequence[tuple[Array, Array]]) -> None:
        """Take each layer's ``(m, v)`` from arrays of any backend."""
        moments = checked_moments(self.layers, moments)
        for layer, (m, v) in zip(self.layers, moments, strict=True):
            layer.m, layer.v = m, v


def checked_moments(
    layers: Sequence[Any], moments: Sequence[tuple[Array, Array]]
) -> list[tuple[Array, Array]]:
    """Copies of `moments` that fit these `ProbLinear` layers."""
    if len(moments) != len(layers):
        raise InvalidValueError(f"There are {len(moments)} pairs (m, v) for {len(layers)} layers.")
    result = []
    for layer, (m, v) in zip(layers, moments, strict=True):
        call, (m, v) = accept(m=move_like(m, layer.m), v=move_like(v, layer.m), like=layer.m)
        m = same_shape(call.xp, "m", call.finite("m", m), "the layer", layer.m.shape)
        v = same_shape(call.xp, "v", call.non_negative("v", v), "the layer", layer.m.shape)
        result.append((call.result(copy(m)), call.result(copy(v))))
    return result


@functools.cache
def portable_layers(backend: str) -> dict[str, type]:
    """The portable layer classes, bound to one backend's arrays."""
    classes: dict[str, type] = {
        cls.__name__: type(cls.__name__, (cls,), {"backend": backend, "__doc__": cls.__doc__})
        for cls in (BayesianLinear, GaussianLikelihood, ProbLinear)
    }
    members = {"backend": backend, "layer_class": classes["ProbLinear"], "__doc__": PBPNet.__doc__}
    return classes | {"PBPNet": type("PBPNet", (PBPNet,), members)}


def layer_classes(backend: str) -> dict[str, type]:
    """A backend's layer classes by name: its plugin's, and the portable ones for the rest."""
    return portable_layers(backend) | dict(ask(backend, "bnncore_layers") or {})


def _walk(model: Any, seen: set[int]) -> Iterator[BayesianLinear]:
    if id(model) in seen or isinstance(model, type):
        return
    seen.add(id(model))
    if isinstance(model, BayesianLinear):
        yield model
    elif isinstance(model, Mapping | list | tuple):
        for item in model.values() if isinstance(model, Mapping) else model:
            yield from _walk(item, seen)
    elif hasattr(model, "__dict__") and not hasattr(model, "__name__"):  # no module or function
        yield from _walk(vars(model), seen)


def require_layers(layers: list[T]) -> list[T]:
    """Refuse a model with no Bayesian layer, whose KL of 0 would hide the mistake."""
    if not layers:
        raise InvalidValueError("model has no Bayesian layer in it.")
    return layers


def total_kl(model: Any) -> Array:
    """The KL divergence of all Bayesian layers in nested lists, dicts and objects, each once."""
    return sum(layer.kl_divergence() for layer in require_layers(list(_walk(model, set()))))


def set_sampling(model: T, sampling: bool) -> T:
    """Switch `sampling` in all of a model's Bayesian layers, and return the model."""
    for layer in require_layers(list(_walk(model, set()))):
        layer.sampling = bool(sampling)
    return model


def predict_monte_carlo(
    forward: Callable[[Any, Any], Array],
    x: Any,
    *,
    rng: Any,
    samples: int = 100,
    noise_variance: Any = 0.0,
) -> Prediction:
    """The mean and variance of `samples` calls ``forward(x, rng)``, with the noise kept apart."""
    call, (x,) = accept(x=x)
    streams = call.ops.streams(rng, check_integer("samples", samples, 2), x)
    draws = call.xp.stack([forward(x, stream) for stream in streams])
    return Prediction.from_draws(draws, noise_variance)

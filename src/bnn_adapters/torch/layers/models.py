"""Whole models with variational layers in them."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

from bnn_adapters.torch.density import Density, LogDensity
from bnn_adapters.torch.inputs import map_tensors, require_module, run_model
from bnn_adapters.torch.layers.parameters import (
    DrawnParameters,
    begin_pass,
    drawn_parameters,
    require_no_pass,
    start_afresh,
)
from bnn_adapters.torch.layers.variational import BayesianModule, gaussian_kl
from bnn_adapters.torch.precision import exact_passes
from bnn_adapters.torch.primitives import widened
from bnn_adapters.torch.private import OnlyTheCopy, PrivateCopy, _Unsharing
from bnncore.backend import backend_of
from bnncore.backend.inputs import check_integer
from bnncore.errors import InvalidValueError
from bnncore.layers.monte_carlo import require_layers
from bnncore.likelihoods.choice import LikelihoodLike
from bnncore.predictions.base import Prediction
from bnncore.typing import ArrayLike, Rng

M = TypeVar("M", bound=nn.Module)


def _bayesian_parts(model: nn.Module) -> tuple[list[BayesianModule], list[DrawnParameters]]:
    """A model's Bayesian layers, and the distributions on the parameters of its other modules."""
    layers = [m for m in require_module(model).modules() if isinstance(m, BayesianModule)]
    parts = drawn_parameters(model)
    require_layers([*layers, *(part for part in parts if any(part.pairs()))])
    return layers, parts


def _generator(rng: Rng, layers: list[BayesianModule], parts: list[DrawnParameters]) -> Rng:
    """One generator for all draws, on the model's device."""
    like = layers[0].w_mu if layers else next(mean for p in parts for _, mean, _ in p.pairs())
    return backend_of(like).streams(rng, 1, like)[0]


def total_kl(model: nn.Module) -> Tensor:
    """Sum the KL divergences of all Bayesian layers in a model. A tied weight counts once.

    Parameters
    ----------
    model
        A module that has at least one Bayesian layer in it.

    Returns
    -------
    One number, as a tensor through which gradients flow.
    """
    layers, parts = _bayesian_parts(model)
    terms = list({key: term for part in parts for key, term in part.kl_terms().items()}.values())
    counted: set[object] = set()
    for layer in layers:
        pairs = layer._pairs()
        terms.append(layer.kl_divergence())
        terms += [-gaussian_kl(*pairs[key], layer.prior_sigma) for key in pairs if key in counted]
        counted.update(pairs)
    return torch.stack(terms).sum()


def set_sampling(model: M, sampling: bool) -> M:
    """Switch `sampling` in all Bayesian layers of a model, in place.

    Parameters
    ----------
    model
        A module that has at least one Bayesian layer in it.
    sampling
        Whether the layers draw their outputs, or give their mean.

    Returns
    -------
    The same model.
    """
    layers, parts = _bayesian_parts(model)
    require_no_pass(parts, "set_sampling")
    for layer in layers:
        layer.sampling = bool(sampling)
    for part in parts:
        part.sampling = bool(sampling)
    return model


@contextlib.contextmanager
def one_draw(model: nn.Module, *, rng: Rng = None) -> Iterator[None]:
    """Draw a model's weights once, and keep that draw for everything inside a ``with`` block.

    Without it, each call of the model draws anew. Use it to generate a sequence from one network,
    to run a method other than ``forward``, and around both the forward and the backward pass of a
    model with activation checkpointing.

    Parameters
    ----------
    model
        A model from `make_bayesian`. While its sampling is off, it keeps its means.
    rng
        An integer seed or a ``torch.Generator``. The default is torch's global generator.

    Returns
    -------
    A context manager.

    Examples
    --------
    >>> from bnn_adapters.torch import make_bayesian
    >>> model, x = make_bayesian(nn.Linear(3, 2)), torch.ones(5, 3)
    >>> with one_draw(model, rng=0):
    ...     torch.equal(model(x), model(x))
    True
    """
    layers, parts = _bayesian_parts(model)
    if drawing := [type(layer).__name__ for layer in layers if layer.sampling]:
        raise InvalidValueError(
            f"model has a {drawing[0]}, which draws anew at every call. one_draw needs a plain "
            "model that was converted by make_bayesian."
        )
    require_no_pass(parts, "one_draw")
    with contextlib.ExitStack() as stack:
        for part in parts:
            stack.enter_context(part.turns.lock)
            stack.callback(part.end_pass)
        begin_pass(parts, (), _generator(rng, layers, parts))
        yield


def _networks(model: nn.Module, rng: Rng, count: int) -> Iterator[nn.Module]:
    """Private copies of a model, each at one draw of its weights.

    A copy enters ``eval()`` after its draw, since that may merge weights or keep what they give.
    """
    private = PrivateCopy(model)
    with _Unsharing(list(private.tensors.values())):
        (model := start_afresh(private.model)).train()
    layers, parts = _bayesian_parts(set_sampling(model, True))
    rng = _generator(rng, layers, parts)
    apart = {id(part.module._parameters[name]) for part in parts for name in part.apart}
    for _ in range(count):
        draws, private = begin_pass(parts, (), rng), PrivateCopy(model)
        for key in draws.keys() - apart:  # for code that finds a parameter without its name
            private.tensors[key].data = draws[key]
        shared: dict[object, Tensor] = {}
        for layer in _bayesian_parts(private.model)[0] if layers else ():
            layer._pass = rng, shared
        yield private.model


def _outputs(network: nn.Module, x: object) -> Tensor:
    """A pass on a copy of `x`, to which it may write, as a later pass may to its outputs."""
    return widened(run_model(network, map_tensors(torch.clone, x))).clone()


def predict_monte_carlo(
    model: nn.Module,
    x: object,
    *,
    rng: Rng = None,
    samples: int = 100,
    noise_variance: ArrayLike[Tensor] = 0.0,
    likelihood: LikelihoodLike | Density | None = None,
    class_axis: int = -1,
) -> Prediction[torch.Tensor]:
    """Predict by running a model with Bayesian layers many times.

    Each pass is the network at one draw of all its weights, whether sampling is on or off. The
    passes run without gradients, on a copy in the model's own ``eval()`` mode that shares the
    weights' memory, so the model itself is never changed.

    Parameters
    ----------
    model
        A module that has at least one Bayesian layer in it.
    x
        The model's inputs, usually a tensor of shape ``(n, ...)``.
    rng
        An integer seed or a ``torch.Generator``. The default is a seed that follows from the state
        of torch's global generator, which is not advanced.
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
    >>> from bnn_adapters.torch import make_bayesian
    >>> model = make_bayesian(nn.Linear(3, 2))
    >>> predict_monte_carlo(model, torch.ones(5, 3), rng=0).variance.shape
    torch.Size([5, 2])
    """
    layers, parts = _bayesian_parts(model)
    require_no_pass(parts, "predict_monte_carlo")
    if rng is None:
        state = torch.default_generator.clone_state()
        rng = int(torch.randint(2**31, (), generator=state, device="cpu"))
    networks = _networks(model, rng, check_integer("samples", samples, 2))
    with torch.no_grad(), exact_passes(model.parameters()):
        first = next(networks)
        with OnlyTheCopy(model, [*layers, *(part.module for part in parts)]):
            draws = [_outputs(first, x)]
        draws += [_outputs(network, x) for network in networks]
    own = None if likelihood is None else LogDensity.wrap(likelihood)
    return Prediction.from_draws(
        torch.stack(draws), noise_variance, likelihood=own, class_axis=class_axis
    )

"""Whole models with variational layers in them."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

from bnn_adapters.torch.conversion import make_bayesian as make_bayesian  # released under this path
from bnn_adapters.torch.density import Density, LogDensity
from bnn_adapters.torch.inputs import require_module, run_model
from bnn_adapters.torch.layers import BayesianModule, weight_draw
from bnn_adapters.torch.parameters import (
    DrawnParameters,
    drawn_parameters,
    held_pass,
    require_no_pass,
    start_afresh,
)
from bnn_adapters.torch.precision import exact_passes
from bnn_adapters.torch.primitives import widened
from bnn_adapters.torch.private import PrivateCopy
from bnncore.arrays.inputs import check_integer
from bnncore.backend import backend_of
from bnncore.errors import InvalidValueError
from bnncore.likelihoods.choice import LikelihoodLike
from bnncore.likelihoods.prediction import Prediction
from bnncore.models.sampling import require_layers, summarize_passes
from bnncore.typing import ArrayLike, Rng

M = TypeVar("M", bound=nn.Module)


@contextlib.contextmanager
def switched(objects: Iterable[object], attribute: str, value: bool) -> Iterator[None]:
    """Set a flag on each object, and restore its own value afterwards, even after an error."""
    changed = [obj for obj in objects if getattr(obj, attribute) != value]
    try:
        for obj in changed:
            setattr(obj, attribute, value)
        yield
    finally:
        for obj in changed:
            setattr(obj, attribute, not value)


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
    """Sum the KL divergences of all Bayesian layers in a model. A shared layer counts once.

    So does a tied parameter of a model from `make_bayesian`.

    Parameters
    ----------
    model
        A module that has at least one Bayesian layer in it.

    Returns
    -------
    One number, as a tensor through which gradients flow.
    """
    layers, parts = _bayesian_parts(model)
    terms = {key: term for part in parts for key, term in part.kl_terms().items()}
    return torch.stack([*(layer.kl_divergence() for layer in layers), *terms.values()]).sum()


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
    with held_pass(parts, _generator(rng, layers, parts)):
        yield


@contextlib.contextmanager
def _held_layers(layers: list[BayesianModule], rng: Rng) -> Iterator[None]:
    """Make each layer of a private copy a plain one, whose weights are one draw."""
    draws: dict[tuple[int, int], Tensor] = {}
    for layer in layers:
        for name, mu, rho in (("w_mu", layer.w_mu, layer.w_rho), ("b_mu", layer.b_mu, layer.b_rho)):
            if mu is not None and rho is not None:
                vars(layer)[name] = draws.setdefault((id(mu), id(rho)), weight_draw(mu, rho, rng))
        layer.sampling = False
    yield
    for layer in layers:
        for name in layer._parameters:
            vars(layer).pop(name, None)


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
        An integer seed or a ``torch.Generator``. The default is torch's global generator.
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
    >>> model = make_bayesian(nn.Linear(3, 2))
    >>> predict_monte_carlo(model, torch.ones(5, 3), rng=0).variance.shape
    torch.Size([5, 2])
    """
    require_no_pass(_bayesian_parts(model)[1], "predict_monte_carlo")
    model = start_afresh(PrivateCopy(model).model)
    layers, parts = _bayesian_parts(set_sampling(model, True))
    rng, draws = _generator(rng, layers, parts), []
    with torch.no_grad(), exact_passes(model.parameters()):
        for _ in range(check_integer("samples", samples, 2)):
            with held_pass(parts, rng), _held_layers(layers, rng):
                draws.append(widened(run_model(model, x)))
    own = None if likelihood is None else LogDensity.wrap(likelihood)
    return summarize_passes(torch.stack(draws), noise_variance, own, class_axis)

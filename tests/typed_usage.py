"""The types that a user sees. mypy checks this file, and nothing runs it.

An ignore comment marks a call that must be refused: mypy reports one that is not needed.
"""

from typing import assert_type

import jax
import numpy as np
import numpy.typing as npt
import torch

import bnn_adapters.jax
import bnn_adapters.numpy
import bnn_adapters.torch
import bnncore
from bnncore import metrics

Floats = npt.NDArray[np.float64]


def results_have_the_class_of_the_inputs(n: Floats, t: torch.Tensor, j: jax.Array) -> None:
    assert_type(bnncore.cholesky(n), Floats)
    assert_type(bnncore.cholesky_solve(n, [1.0, 2.0]), Floats)
    assert_type(bnncore.gaussian_kl(t, 1.0), torch.Tensor)
    assert_type(bnncore.relu_moments(j, j), tuple[jax.Array, jax.Array])
    assert_type(bnncore.CholeskyFactor.of(t).inverse(), torch.Tensor)
    assert_type(bnncore.negative_elbo(t, t, batch_size=1, dataset_size=2).loss, torch.Tensor)
    assert_type(bnncore.MLP.of([j], [j]).jacobian(j), jax.Array)
    assert_type(metrics.reliability(n, [0, 1]).accuracy, Floats)


def posteriors_keep_the_class_of_their_arrays(t: torch.Tensor, j: jax.Array) -> None:
    posterior = bnncore.LaplaceApproximation.fit(j, j, j).tune().with_prior(2.0)
    assert_type(posterior.sample(3, rng=0), jax.Array)
    assert_type(
        posterior.predict(bnncore.LayerJacobian(j), j).interval(), tuple[jax.Array, jax.Array]
    )
    posterior.predict(t, t)  # type: ignore[arg-type]
    laplace = bnn_adapters.torch.fit_laplace(torch.nn.Linear(1, 2), [(t, t)], likelihood="binary")
    assert_type(laplace.predict(t).probs, torch.Tensor)
    assert_type(metrics.entropy_parts(laplace.predict(t, samples=9, rng=0)).model, torch.Tensor)


def parameters_count_as_tensors(p: torch.nn.Parameter, t: torch.Tensor) -> None:
    bnncore.gaussian_kl(p, 1.0).backward()
    assert_type(bnncore.gaussian_kl(p, t), torch.Tensor)


def layers_hold_their_own_arrays(n: Floats, j: jax.Array, t: torch.Tensor) -> None:
    assert_type(bnn_adapters.numpy.BayesianLinear(3, 2)(n), np.ndarray)
    assert_type(bnn_adapters.jax.BayesianLinear(3, 2)(j, rng=0), jax.Array)
    assert_type(bnn_adapters.torch.PBPNet([3, 1]).forward_moments(n)[0], torch.Tensor)
    bnn_adapters.jax.BayesianLinear(3, 2)(t)  # type: ignore[arg-type]


def unknown_options_are_refused(n: Floats) -> None:
    bnncore.gaussian_nll(n, n, std=1.0, reduction="average")  # type: ignore[arg-type]
    bnncore.MLP.of([n], [n], activation="sigmoid")  # type: ignore[arg-type]
    bnncore.LaplaceApproximation.fit(n, n, n, solver="qrr")  # type: ignore[arg-type]

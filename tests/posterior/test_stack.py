"""A stack of posteriors equals its members' own fits, and dense algebra."""

import array_api_strict
import jax
import numpy as np
import pytest
import torch

import bnncore
from bnncore import LaplaceApproximation

fit, RNG = LaplaceApproximation.fit, np.random.default_rng(0)
ARRAYS = {"numpy": np.asarray, "torch": torch.tensor, "strict": array_api_strict.asarray}


def problem(stack, rows, size, outputs=()):
    shapes = (size,), (rows, *outputs, size), (rows, *outputs)
    return [RNG.normal(size=(*stack, *shape)) for shape in shapes]


def close(found, wanted):
    np.testing.assert_allclose(bnncore.to_backend(found, "numpy"), wanted, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("backend", ARRAYS)
@pytest.mark.parametrize(
    ("stack", "rows", "size", "outputs"),
    [((7,), 6, 3, ()), ((2, 4), 2, 5, ()), ((4,), 5, 1, ()), ((1,), 5, 3, ()), ((3,), 4, 5, (2,))],
)
def test_a_stack_equals_the_loop(backend, stack, rows, size, outputs):
    array, (w, j, r) = ARRAYS[backend], problem(stack, rows, size, outputs)
    weight = RNG.integers(3, size=(*stack, rows)) / 2
    settings = {
        "prior_precision": 1 + RNG.random((*stack, size)),
        "prior_mean": RNG.normal(size=(*stack, size)),
        "noise_variance": 1 + RNG.random((*stack, *(outputs or (1,)))),
        "sample_weight": weight,
    }

    def results(w, j, r, **settings):
        first = fit(w, j, r, **settings)
        later = first.update(2 * j, r).at_mode().with_prior(3.0)
        prediction = later.predict(j, r, joint=True)
        evidence = first.log_marginal_likelihood(), later.log_marginal_likelihood(normalized=False)
        spreads = later.covariance(), later.marginal_variances(), prediction.covariance
        return later.mean, *evidence, *spreads, prediction.interval()[0], prediction.log_prob(0 * r)

    found = results(*map(array, (w, j, r)), **{name: array(x) for name, x in settings.items()})
    for k in np.ndindex(stack):
        wanted = results(w[k], j[k], r[k], **{name: x[k] for name, x in settings.items()})
        for own, theirs in zip(found, wanted, strict=True):
            close(own[(*k, ...)], theirs)


def test_one_row_each_and_shared_features_as_in_a_bandit():
    w, j, r = problem((4,), 1, 3)
    stack = fit(0 * w, j[:, :0], r[:, :0]).update(j[:, 0], r[:, 0], sample_weight=[1, 0, 0, 0])
    precision = j[0].T @ j[0] + np.eye(3)
    close(stack.at_mode().mean, [np.linalg.solve(precision, j[0].T @ r[0]), *np.zeros((3, 3))])
    shared = stack.predict(np.eye(3), np.zeros((4, 3))).variance
    close(shared, [np.diag(np.linalg.inv(precision)), *np.ones((3, 3))])


def test_draws_have_each_members_covariance_and_are_independent():
    w, j, r = problem((2,), 6, 3)
    stack, wanted = fit(w, j, r, noise_variance=0.5), np.zeros((6, 6))
    wanted[:3, :3], wanted[3:, 3:] = np.linalg.inv(2 * j.mT @ j + np.eye(3))
    weights = stack.sample(40_000, rng=0) - w
    functions = stack.predict(np.eye(3), 0 * w, joint=True).sample(40_000, rng=1)
    for draws in weights, functions:
        assert draws.shape == (40_000, 2, 3)
        np.testing.assert_allclose(np.cov(draws.reshape(-1, 6).T), wanted, atol=0.03 * wanted.max())


def test_a_member_is_a_whole_posterior_and_a_stack_saves_converts_and_traces(tmp_path):
    w, j, r = problem((3,), 8, 2)
    stack = fit(w, j, r, noise_variance=[1.0, 2.0, 3.0])
    close(stack[1].tune().covariance(), fit(w[1], j[1], r[1], noise_variance=2).tune().covariance())
    bnncore.save(tmp_path / "file", stack[1:])
    close(bnncore.load(tmp_path / "file", backend="torch").covariance(), stack.covariance()[1:])
    assert bnncore.convert(stack, dtype="float32").covariance().dtype == np.float32
    traced = jax.jit(fit)(w, j, r).log_marginal_likelihood()
    np.testing.assert_allclose(traced, fit(w, j, r).log_marginal_likelihood(), 1e-4)
    with pytest.raises(AttributeError, match=r"stack\[0\]"):
        stack.tune()


def test_a_column_or_a_row_stays_a_vector():
    w, j, r = problem((), 4, 4)
    assert fit(w[:, None], j, r).mean.shape == fit(w[None], j, r).mean.shape == (4,)
    assert fit(w[:, None], j[:, None], r[:, None]).mean.shape == (4,)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"prior_precision": np.ones(3)}, "could also be read"),
        ({"residuals": np.ones((2, 5))}, "residuals has shape"),
        ({"residuals": np.ones((3, 4))}, "jacobian has shape"),
        ({"sample_weight": np.ones(4)}, "does not broadcast"),
        ({"jacobian": np.full((3, 5, 3), np.nan)}, "jacobian must be finite"),
        ({"jacobian": np.ones((3, 5, 3)), "prior_precision": 0}, "matrix 0 in the stack"),
        ({"solver": "qr"}, "only solver"),
    ],
)
def test_refusals(change, words):
    given = dict(zip(["weights", "jacobian", "residuals"], problem((3,), 5, 3), strict=True))
    with pytest.raises(bnncore.BnnError, match=words):
        fit(**given | change)

"""Large arrays go in blocks and by closed-form slopes, with the numbers of small ones."""

import itertools

import mpmath
import numpy as np
import pytest
import torch
from scipy.special import log_softmax

import bnncore
from bnncore.jacobians.factored import DirectJacobian

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("array", [np.asarray, torch.tensor])
def test_blocks_of_a_transposed_array_have_their_tails(array):
    mean = array(RNG.uniform(-30, 10, (701, 601))).T
    first, second = bnncore.relu_moments(mean, array(np.full(701, 1.0)))
    for i, j in [(0, 0), (600, 700), *RNG.integers(600, size=(20, 2)).tolist()]:
        with mpmath.workdps(50):
            z = mpmath.mpf(float(mean[i, j]))
            one = z * mpmath.ncdf(z) + mpmath.npdf(z)
            wanted = float(one), float(mpmath.ncdf(z) + one * (z - one))
        np.testing.assert_allclose([first[i, j], second[i, j]], wanted, 1e-12)


@pytest.mark.parametrize("rows", [2, 50_000])
def test_the_slopes_are_those_of_autodiff(rows):
    def total(mean, spread, centre, width):
        first, second = bnncore.relu_moments(4 * mean, spread)
        return (first * second).sum() + bnncore.gaussian_kl(
            mean, spread, prior_mean=centre, prior_std=width
        )

    given = RNG.normal(size=(rows, 3)), RNG.uniform(0.1, 2, (rows, 3)), RNG.normal(size=3), 0.7
    given = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in given]
    wanted = torch.func.grad(total, (0, 1, 2, 3))(*given)
    torch.testing.assert_close(torch.autograd.grad(total(*given), given), wanted)
    if rows == 2:
        assert torch.autograd.gradcheck(total, given, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(total, given)


@pytest.mark.parametrize("reduction", ["sum", "mean", "none"])
@pytest.mark.parametrize("rows", [2, 50_000])
def test_the_divergence_has_torchs_gradient_however_its_arguments_broadcast(rows, reduction):
    for shapes in itertools.product([(), (3,), (rows, 3)], repeat=4):
        if next(filter(None, shapes), ()) != max(shapes, key=len):
            continue
        given = [torch.tensor(RNG.uniform(0.5, 2, own), requires_grad=True) for own in shapes]
        laws = (torch.distributions.Normal(*given[k : k + 2]) for k in (0, 2))
        wanted = torch.distributions.kl_divergence(*laws)
        wanted = wanted.mean() if reduction == "mean" else wanted.sum()
        prior = {"prior_mean": given[2], "prior_std": given[3]}
        found = bnncore.gaussian_kl(*given[:2], **prior, reduction=reduction).sum()
        torch.testing.assert_close(*((x, torch.autograd.grad(x, given)) for x in (found, wanted)))


def test_the_relu_has_no_kink_where_its_formula_is_clipped():
    means = 9 + torch.arange(-3, 4, dtype=torch.float64) * 2e-15
    slopes = torch.func.grad(lambda *x: bnncore.relu_moments(*x)[0].sum(), (0, 1))(means, means**0)
    torch.testing.assert_close(slopes, (means**0, 0 * means))


def test_torch_may_be_told_to_be_deterministic():
    x = torch.linspace(-9, 1, 5000).view(100, 50).T
    wanted = bnncore.relu_moments(x.numpy(), 1.0)
    torch.use_deterministic_algorithms(True)
    try:
        np.testing.assert_allclose(bnncore.relu_moments(x, 1.0), wanted, 1e-4)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_result_may_be_changed_in_place_before_the_backward_pass():
    x = torch.tensor([1.0, -2.0], requires_grad=True)
    divergence, (mean, _) = bnncore.gaussian_kl(x, 1.0), bnncore.relu_moments(x, 0.0)
    divergence /= 2
    mean *= 3
    (divergence + mean.sum()).backward()
    assert x.grad.tolist() == [3.5, -1.0]


@pytest.mark.parametrize("samples", [None, 4000])
def test_kronecker_variances_in_many_runs_are_those_of_dense_algebra(samples, monkeypatch):
    rng, (n, c, width, out) = np.random.default_rng(0), (90, 3, 5, 4)
    a, g, logits = (rng.standard_normal(x) for x in [(n, width), (n, c, out), (n, c)])
    layer, options = (
        bnncore.LayerJacobian(a, g),
        {"likelihood": "classification", "structure": "kron"},
    )
    summary = bnncore.Summary.of(layer, logits, logits.argmax(1), **options)
    posterior = bnncore.LaplaceApproximation.from_summary(np.zeros(width * out), summary)
    dense = np.einsum("nco,ni->ncoi", g, a).reshape(n, c, -1)
    covariance = dense @ posterior.covariance() @ dense.mT
    monkeypatch.setattr("bnn_adapters.numpy.primitives._BLOCK", 16)
    found = posterior.predict(layer, logits, samples=samples, rng=0)
    np.testing.assert_allclose(found.variance, covariance.diagonal(0, 1, 2), rtol=1e-12)
    noise = np.linalg.cholesky(covariance) @ rng.standard_normal((n, c, 4000))
    odds = np.exp(logits[..., None] + noise)
    wanted = (odds / odds.sum(1, keepdims=True)).mean(-1)
    np.testing.assert_allclose(found.probs, wanted, atol=0.03 if samples else 0.08)


@pytest.mark.parametrize("array", [np.asarray, torch.tensor])
@pytest.mark.parametrize("shift", [0.0, 1e-6, 0.3])
def test_the_divergences_of_many_nearly_equal_gaussians(array, shift):
    excess = np.geomspace(1e-9, 0.6, 40) * np.array([[1], [-1]])
    std = (1 + excess).ravel()
    with mpmath.workdps(60):
        wanted = [
            (r * r - 1 + mpmath.mpf(shift) ** 2) / 2 - mpmath.log(r) for r in map(mpmath.mpf, std)
        ]
    many = array(np.asfortranarray(np.tile(std, (2000, 1))))
    found = bnncore.gaussian_kl(shift, many, reduction="none")
    np.testing.assert_allclose(found, np.tile(np.array(wanted, float), (2000, 1)), rtol=3e-15)
    for some in slice(5), slice(80):  # a sum of tiny terms, and one that large terms hide
        total = bnncore.gaussian_kl(shift, many[:, some])
        assert float(total) == pytest.approx(2000 * float(sum(wanted[some])), rel=1e-14, abs=0)


@pytest.mark.parametrize("rows", [3, 100_000])
def test_a_sum_in_blocks_with_some_that_nearly_agree(rows):
    std = np.repeat([1 + 2.0**-30, 3.0, 1 - 2.0**-30], rows)
    wanted = rows * (4 - np.log(3))
    assert bnncore.gaussian_kl(0.0, std) == pytest.approx(wanted, rel=1e-14)
    tensor = torch.tensor(std, requires_grad=True)
    (2 * bnncore.gaussian_kl(0.0, tensor)).backward()
    np.testing.assert_allclose(tensor.grad, 2 * (std - 1) * (std + 1) / std, rtol=1e-14)


@pytest.mark.parametrize(("dtype", "end", "rtol"), [("d", 36, 2e-13), ("f", 12, 2e-5)])
def test_the_relu_moments_at_every_distance(dtype, end, rtol):
    mean = np.linspace(-end, 12, 3001).astype(dtype)
    with mpmath.workdps(50):
        ones = [(z, z * mpmath.ncdf(z) + mpmath.npdf(z)) for z in map(mpmath.mpf, mean.tolist())]
        wanted = np.array([(one, mpmath.ncdf(z) + one * (z - one)) for z, one in ones], float)
    np.testing.assert_allclose(bnncore.relu_moments(mean, 1.0), wanted.T, rtol)


def test_a_last_layer_turns_its_classes_once_for_all_rows(monkeypatch):
    rng, turns, turned = np.random.default_rng(0), [], DirectJacobian._turned
    layer, logits = bnncore.LayerJacobian(rng.normal(size=(500, 3))), rng.normal(size=(500, 100))
    options = {"likelihood": "classification", "structure": "kron"}
    summary = bnncore.Summary.of(layer, logits, logits.argmax(1), **options)
    posterior = bnncore.LaplaceApproximation.from_summary(np.zeros(300), summary)
    monkeypatch.setattr(DirectJacobian, "_turned", lambda *x: turns.append(x) or turned(*x))
    posterior.predict(layer, logits)
    assert len(turns) == 1


def test_a_certain_mean_passes_the_relu_with_its_slopes():
    def total(mean, variance):
        first, second = bnncore.relu_moments(mean, variance)
        return (first + 2 * second).sum()

    given = [torch.tensor(x, requires_grad=True) for x in ([-3.0, 0.0, 1e-30, 4.0], [0.0] * 4)]
    wanted = torch.tensor([0.0, 0, 1, 1]), torch.tensor([0.0, 0, 2, 2])
    assert torch.equal(bnncore.relu_moments(*given)[0], given[0].relu())
    torch.testing.assert_close(torch.autograd.grad(total(*given), given), wanted)
    torch.testing.assert_close(torch.func.grad(total, (0, 1))(*given), wanted)


@pytest.mark.parametrize("array", [np.asarray, torch.tensor])
def test_many_classes_go_a_few_rows_at_a_time(array):
    logits, variance = RNG.normal(size=(2, 41, 60_000))
    kind, z = bnncore.likelihoods.Categorical(), RNG.normal(size=(41, 1, 59_999))
    centred = (logits - logits.mean(1, keepdims=True)) / np.sqrt(1 + np.pi / 8 * variance**2)
    found = kind.class_log_probs(array(logits), array(variance**2))
    np.testing.assert_allclose(found, log_softmax(centred, 1), rtol=1e-12)
    # R'R is the identity under the weights 1 / p, whichever root R it is.
    directions = np.asarray(kind.fisher_root(array(logits), None).directions(array(z)))[:, 0]
    lengths = (directions**2 / np.exp(log_softmax(logits, 1))).sum(1)
    np.testing.assert_allclose(lengths, (z**2).sum((1, 2)), rtol=1e-10)

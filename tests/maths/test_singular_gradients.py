"""Derivatives of posteriors whose curvature is singular, against dense algebra."""

import numpy as np
import pytest
import torch

import bnncore
from bnncore.backend import backend_of

PRIOR, NOISE = 0.7, 0.5
FLAWS = {
    "sound": lambda x: x,
    "one dead": lambda x: x * (np.arange(x.shape[-1]) != 1),
    "several dead": lambda x: x * (np.arange(x.shape[-1]) % 2),
    "mostly dead": lambda x: x * (np.arange(x.shape[-1]) == 2),
    "all dead": lambda x: 0 * x,
    "copied": lambda x: x[..., np.arange(x.shape[-1]) % 3],
}


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape)


def like(x, values):
    ops = backend_of(x)
    return ops.from_host(values, x.dtype, ops.device(x))


def ours(structure, jacobian, x, size, outputs=1, rank=50):
    """The evidence less its constant, and a sum over the other results."""
    xp, zeros = backend_of(x).xp, like(x, np.zeros((len(x), outputs)))
    summary = bnncore.Summary.of(
        jacobian, zeros, zeros, structure=structure, noise_variance=NOISE, rank=rank
    )
    posterior = bnncore.LaplaceApproximation.from_summary(
        like(x, np.zeros(size)), summary, prior_precision=PRIOR
    )
    test = like(x, normal(9, 3, size))
    prediction = posterior.predict(test, test[:, 0], joint=True)
    parts = prediction.variance, prediction.covariance, posterior.marginal_variances()
    return xp.stack([posterior.log_marginal_likelihood(), sum(xp.sum(part) for part in parts)])


def dense(curvature):
    size = len(curvature)
    precision, test = curvature / NOISE + PRIOR * torch.eye(size).double(), normal(9, 3, size)
    inverse = torch.linalg.inv(precision)
    joint = torch.tensor(test) @ inverse @ torch.tensor(test).T
    return torch.stack(
        [-torch.logdet(precision) / 2, joint.trace() + joint.sum() + inverse.trace()]
    )


def derivatives(function, *arrays, dtype=torch.float64):
    inputs = tuple(torch.tensor(x, dtype=dtype) for x in arrays)
    return torch.autograd.functional.jacobian(function, inputs)


def assert_agree(found, wanted, tolerance=1e-9):
    for own, other in zip(found, wanted, strict=True):
        scale = max(1, float(other.abs().max()))
        np.testing.assert_allclose(own, other, atol=tolerance * scale, equal_nan=False)


def kron(a, g):
    return ours("kron", bnncore.LayerJacobian(a, g), a, a.shape[1] * g.shape[2], g.shape[1])


def dense_kron(a, g):
    return dense(torch.kron(torch.einsum("nco,ncp->op", g, g), a.T @ a / len(a)))


@pytest.mark.parametrize("flaw", FLAWS)
@pytest.mark.parametrize("shape", [(20, 6), (6, 6), (4, 7), (5, 30)])
@pytest.mark.parametrize(("structure", "rank"), [("qr", 50), ("lowrank", 50), ("lowrank", 7)])
def test_a_dead_column(structure, rank, shape, flaw):
    j = FLAWS[flaw](normal(0, *shape))
    wanted = derivatives(lambda j: dense(j.T @ j), j)
    for dtype, tolerance in ((torch.float64, 1e-9), (torch.float32, 2e-4)):
        found = derivatives(lambda j: ours(structure, j, j, shape[1], rank=rank), j, dtype=dtype)
        assert_agree(found, wanted, tolerance)


@pytest.mark.parametrize("flaw", FLAWS)
@pytest.mark.parametrize("rows", [2, 20])
def test_a_dead_unit_in_a_kronecker_factor(rows, flaw):
    for a, g in (
        (FLAWS[flaw](normal(0, rows, 6)), FLAWS[flaw](normal(1, rows, 2, 5))),
        (FLAWS[flaw](normal(2, rows, 40)), normal(3, rows, 2, 2)),
    ):
        wanted = derivatives(dense_kron, a, g)
        assert_agree(derivatives(kron, a, g), wanted)
        assert_agree(derivatives(kron, a, g, dtype=torch.float32), wanted, 2e-3)


@pytest.mark.parametrize("compiled", [pytest.param(False, marks=pytest.mark.long), True])
@pytest.mark.parametrize("case", ["qr", "wide qr", "lowrank", "kron"])
def test_dead_units_in_jax(jax, case, compiled):
    dead = FLAWS["several dead"]
    arrays = [dead(normal(0, 4 if case == "wide qr" else 12, 6)), dead(normal(1, 12, 2, 4))]
    function, wanted = kron, derivatives(dense_kron, *arrays) if case == "kron" else None
    if case != "kron":
        arrays, wanted = arrays[:1], derivatives(lambda j: dense(j.T @ j), arrays[0])

        def function(j):
            return ours(case.split()[-1], j, j, 6)

    function = jax.jit(function) if compiled else function
    found = jax.jacrev(lambda arrays: function(*arrays))([jax.numpy.asarray(x) for x in arrays])
    assert_agree(found, wanted)


@pytest.mark.parametrize("structure", ["qr", "lowrank", "kron"])
def test_dead_units_under_torchs_transforms(structure):
    j = FLAWS["several dead"](normal(0, 12, 6))
    (wanted,), j = derivatives(lambda j: dense(j.T @ j), j), torch.tensor(j)

    def function(j):
        return ours(structure, bnncore.LayerJacobian(j), j, 6)

    for transform in (torch.func.jacrev, torch.func.jacfwd):
        options = {"randomness": "same"} if transform is torch.func.jacfwd else {}
        assert_agree([transform(function, **options)(j)], [wanted])


def test_a_truncated_sketch_has_the_gradient_of_its_values():
    j = FLAWS["one dead"](normal(0, 20, 8))

    def truncated(j):
        _, values, vectors = torch.linalg.svd(j, full_matrices=False)
        return dense(vectors[:3].T * values[:3] ** 2 @ vectors[:3])

    found = derivatives(lambda j: ours("lowrank", j, j, 8, rank=3), j)
    assert_agree(found, derivatives(truncated, j))
    wide = torch.tensor(FLAWS["one dead"](normal(0, 16, 18)), requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda j: ours("lowrank", j, j, 18, rank=2), wide, fast_mode=True
    )


def with_singular_values(seed, rows, values):
    left, right = (np.linalg.qr(normal(seed, n, len(values)))[0] for n in (rows, len(values)))
    return left * values @ right


TIES = {
    "all": [3, 3, 3, 3],
    "some": [1, 3, 3, 2],
    "beside null": [0, 0, 2, 2],
    "near in float64": [1, 1 + 1e-11, 2, 2 + 1e-7],
    "near in float32": [1, 1 + 3e-6, 2, 2.001],
}


@pytest.mark.parametrize("values", TIES.values(), ids=TIES)
def test_equal_eigenvalues_in_a_kronecker_factor(values):
    one_hot = np.tile(np.eye(4), (5, 1))
    g = with_singular_values(1, 40, values).reshape(20, 2, 4)
    for a in with_singular_values(0, 20, values), one_hot:
        wanted = derivatives(dense_kron, a, g)
        assert_agree(derivatives(kron, a, g), wanted)
        assert_agree(derivatives(kron, a, g, dtype=torch.float32), wanted, 2e-4)
    assert_agree([torch.func.jacfwd(kron)(torch.tensor(a), torch.tensor(g))], wanted[:1])


@pytest.mark.parametrize("inner", [False, True])
def test_equal_eigenvalues_in_jax(jax, inner):
    a, g = with_singular_values(0, 8, [2, 2, 1]), with_singular_values(1, 8, [1, 1])[:, None]
    outer = jax.jacrev(jax.jit(kron), (0, 1)) if inner else jax.jit(jax.jacrev(kron, (0, 1)))
    assert_agree(outer(*map(jax.numpy.asarray, (a, g))), derivatives(dense_kron, a, g))


def test_equal_eigenvalues_in_the_covariance_and_its_products():
    a, v = with_singular_values(0, 9, TIES["some"]), torch.tensor(normal(1, 8))

    def ours(a):
        zeros = a.new_zeros(9, 2)
        summary = bnncore.Summary.of(bnncore.LayerJacobian(a), zeros, zeros, structure="kron")
        posterior = bnncore.LaplaceApproximation.from_summary(0 * v, summary)
        return posterior.covariance() @ v + posterior.precision.solve(v)

    def dense(a):
        return 2 * torch.linalg.solve(torch.block_diag(a.T @ a, a.T @ a) + torch.eye(8), v)

    assert_agree(derivatives(ours, a), derivatives(dense, a))


@pytest.mark.parametrize(("structure", "rank"), [("qr", 50), ("lowrank", 50), ("lowrank", 5)])
def test_equal_eigenvalues_among_few_rows(structure, rank):
    j = with_singular_values(0, 7, TIES["some"]).T
    found = derivatives(lambda j: ours(structure, j, j, 7, rank=rank), j)
    assert_agree(found, derivatives(lambda j: dense(j.T @ j), j))


@pytest.mark.parametrize("rows", [np.eye(3), normal(0, 2, 3), normal(0, 5, 3)])
def test_function_draws_have_the_gradient_of_their_values(rows, jax):
    def draws(x):  # two outputs repeat each eigenvalue, and five rows leave a null space
        zeros, w = like(x, np.zeros((3, 2))), like(x, np.zeros(6))
        summary = bnncore.Summary.of(bnncore.LayerJacobian(like(x, np.eye(3))), zeros, zeros)
        posterior = bnncore.LaplaceApproximation.from_summary(w, summary)
        joint = posterior.predict(bnncore.LayerJacobian(x), x[:, :2], joint=True)
        return (joint.sample(2, rng=0) ** 2).sum()

    assert torch.autograd.gradcheck(draws, torch.tensor(rows, requires_grad=True))
    x, step = jax.numpy.asarray(rows), 1e-6 * normal(1, *rows.shape)
    wanted = (draws(x + step) - draws(x - step)) / 2
    np.testing.assert_allclose((jax.jit(jax.grad(draws))(x) * step).sum(), wanted, rtol=1e-6)


@pytest.mark.parametrize("structure", ["full", "diag", "kron"])
def test_a_row_of_variance_0_has_a_gradient_under_samples(structure):
    x, labels = torch.tensor(normal(0, 20, 5)), torch.arange(20) % 3
    g = torch.tensor(normal(1, 20, 3, 4))
    summary = bnncore.Summary.of(
        bnncore.LayerJacobian(x, g),
        x[:, :3],
        labels,
        likelihood="classification",
        structure=structure,
    )
    posterior = bnncore.LaplaceApproximation.from_summary(x.new_zeros(20), summary)

    def probs(z):
        layer = bnncore.LayerJacobian(z, g[:2])
        return posterior.predict(layer, z[:, :3], samples=4, rng=0).probs[:, 0]

    z = torch.stack([0 * x[0], x[1]]).requires_grad_()
    assert torch.autograd.grad(probs(z).sum(), z)[0].isfinite().all()
    assert torch.autograd.gradcheck(lambda row: probs(torch.stack([0 * row, row])), z[1])


@pytest.mark.parametrize("flaw", ["sound", "one dead", "several dead"])
@pytest.mark.parametrize("rows", [4, 9])
@pytest.mark.parametrize("structure", ["qr", "lowrank", "kron"])
def test_second_derivatives_are_right_or_nan(structure, rows, flaw):
    j = torch.tensor(FLAWS[flaw](normal(0, rows, 5)))
    jacobian = bnncore.LayerJacobian if structure == "kron" else lambda j: j
    found = torch.autograd.functional.hessian(lambda j: ours(structure, jacobian(j), j, 5).sum(), j)
    wanted = torch.autograd.functional.hessian(lambda j: dense(j.T @ j).sum(), j)
    known = found.isfinite()
    assert known.all() or flaw != "sound" or rows < 5
    np.testing.assert_allclose(found[known], wanted[known], atol=1e-8)


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize("dead", [1, 40, 299, 300])
def test_a_large_factor_with_many_dead_units(backend, dead):
    rng, array = np.random.default_rng(0), __import__(backend).asarray
    a, new, zeros = rng.standard_normal((50, 300)), rng.standard_normal((5, 300)), np.zeros(50)
    a[:, rng.permutation(300)[:dead]] = 0
    layer = bnncore.LayerJacobian(array(a))
    summary = bnncore.Summary.of(layer, array(zeros), array(zeros), structure="kron")
    posterior = bnncore.LaplaceApproximation.from_summary(array(np.ones(300)), summary)
    found = posterior.predict(bnncore.LayerJacobian(array(new)), array(zeros[:5])).variance
    wanted = (new * np.linalg.solve(a.T @ a + np.eye(300), new.T).T).sum(1)
    np.testing.assert_allclose(found, wanted, rtol=1e-10)


def test_the_gradient_through_a_large_factor_with_many_dead_units():
    a = torch.randn(300, 256, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    a[:, ::5], zeros = 0, a.new_zeros(300)
    summary = bnncore.Summary.of(
        bnncore.LayerJacobian(a.requires_grad_()), zeros, zeros, structure="kron"
    )
    value = bnncore.LaplaceApproximation.from_summary(zeros[:256], summary).precision.log_det()
    wanted = 2 * torch.linalg.solve(a.T @ a + torch.eye(256), a.T).T
    torch.testing.assert_close(torch.autograd.grad(value, a)[0], wanted.detach())

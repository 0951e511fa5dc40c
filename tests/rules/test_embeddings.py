"""An embedding is a dense layer on one-hot inputs, and a tied table is the sum of its uses."""

import numpy as np
import pytest
import torch
from torch import nn
from torch_models import Custom, batches, brute_force, gauss_newton, targets_for

import bnncore
from bnn_adapters.torch import attach, fit_laplace
from bnn_adapters.torch.tap.interface import TorchTap
from bnncore import extend
from bnncore.extend import FactoredJacobian
from bnncore.jacobians.indexed import IndexedJacobian
from bnncore.jacobians.stacking import stack_rows
from bnncore.jacobians.tied import add_jacobians

ENTRIES, WIDTH = 11, 3
close = np.testing.assert_allclose


@pytest.fixture
def never_row_by_row(monkeypatch):
    monkeypatch.setattr(TorchTap, "_row_by_row", lambda *_: pytest.fail("It went row by row."))


def tokens(rows=6, length=5):
    torch.manual_seed(0)
    x = torch.randint(ENTRIES - 1, (rows, length))
    x[:, -1] = x[:, 0]
    return x


def mixed(h):
    return (h + h.cumsum(1).sin()).tanh()


def classifier(**options):
    return Custom(
        lambda m, x: m.head(mixed(m.embed(x)).mean(1)),
        embed=nn.Embedding(ENTRIES, WIDTH, **options),
        head=nn.Linear(WIDTH, 4),
    ).double()


def fitted(model, x, structure, subset="embed", size=4):
    """The posterior, the exact Gauss-Newton matrix, and the Jacobian."""
    outputs, jacobian = brute_force(model, x, [f"{subset}.weight"])
    y = targets_for("classification", outputs)
    settings = {"likelihood": "classification", "structure": structure, "subset": subset}
    laplace = fit_laplace(model, batches(size, x, y), prior_precision=0.3, **settings)
    return laplace, gauss_newton("classification", outputs, jacobian, y), jacobian


def matrix(laplace):
    return laplace.curvature @ torch.eye(len(laplace.mean)).double()


def check_exact(laplace, x, exact, jacobian, structure):
    """What is exact in each structure, and that predictions use the fitted matrix exactly."""
    found = matrix(laplace)
    if structure == "full":
        close(found, exact, atol=1e-12)
    elif structure == "diag":
        close(found, exact.diag().diag(), atol=1e-12)
    elif structure == "ekfac":  # a projection of the exact matrix
        close((found * (found - exact)).sum(), 0, atol=1e-12)
        close(found.trace(), exact.trace())
    flat = jacobian.flatten(0, -2)
    covariance = flat @ torch.linalg.solve(found + 0.3 * torch.eye(len(found)).double(), flat.T)
    close(laplace.predict(x).variance.flatten(), covariance.diag(), atol=1e-12)
    joint = laplace.predict(x, joint=True).covariance
    close(joint.reshape(covariance.shape), covariance, atol=1e-12)


@pytest.mark.usefixtures("never_row_by_row")
@pytest.mark.parametrize("structure", ["kron", "ekfac", "diag", "full"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": -8}, {"sparse": True}], ids=str)
def test_an_embedding_equals_brute_force(options, structure):
    x = tokens()
    laplace, exact, jacobian = fitted(classifier(**options), x, structure)
    assert laplace.structures == {"embed.weight": structure}
    check_exact(laplace, x, exact, jacobian, structure)


@pytest.mark.parametrize("structure", ["kron", "ekfac"])
def test_the_factors_are_those_of_one_hot_inputs(structure):
    x, model = tokens(), classifier()
    dense = Custom(
        lambda m, x: m.head(mixed(m.embed(x)).mean(1)),
        embed=nn.Linear(ENTRIES, WIDTH, bias=False),
        head=model.head,
    )
    dense.embed.weight.data = model.embed.weight.T.clone()
    found = fitted(model, x, structure)[0].posterior.summary.curvature[0]
    wanted = fitted(dense, torch.eye(ENTRIES).double()[x], "kron")
    kron = wanted[0].posterior.summary.curvature[0]
    if structure == "kron":
        assert found.inputs.shape == (ENTRIES,)
        close(found.matrix(), kron.matrix(), atol=1e-12)
    else:
        basis = np.kron(np.linalg.eigh(kron.outputs)[1], np.eye(ENTRIES))
        close(found.values.flatten(), np.diag(basis.T @ wanted[1].numpy() @ basis), atol=1e-12)


@pytest.mark.parametrize("options", [{"max_norm": 100.0}, {"scale_grad_by_freq": True}], ids=str)
def test_options_that_are_no_plain_look_up_are_declined(options):
    table = torch.ones(3, 2)
    book, call = extend.RuleBook(), nn.functional.embedding
    assert book.match("embedding", call, (torch.tensor([0]), table), {}) is not None
    assert book.match("embedding", call, (torch.tensor([0]), table), options) is None


def indexed_pair(positions, entries=7):
    rng = np.random.default_rng(0)
    indices, g = rng.integers(-1, 5, (3, positions)), rng.normal(size=(3, 2, positions, 4))
    a = (indices[..., None] == np.arange(entries)) * 1.0
    return IndexedJacobian.of(indices, g, entries), a, g * (indices >= 0)[:, None, :, None]


@pytest.mark.parametrize("positions", [0, 1, 2, 9])
def test_each_method_equals_that_of_the_dense_jacobian(positions):
    own, a, g = indexed_pair(positions)
    dense, rng = np.einsum("ncto,nti->ncoi", g, a).reshape(3, 2, 28), np.random.default_rng(1)
    v, z, variances = rng.normal(size=(28, 3)), rng.normal(size=(3, 2, 3)), rng.random((2, 28))
    root = extend.DiagonalRoot(rng.random((3, 2)), weight=rng.random(3))
    close(own.dense(), dense, atol=1e-14)
    close(own.times(v), dense @ v, atol=1e-13)
    close(own.transpose_times(z), np.einsum("ncd,ncr->dr", dense, z), atol=1e-13)
    close(own.weigh(variances), dense**2 @ variances.T)
    close(own.squares(root), np.einsum("ncd,nc,n->d", dense**2, root.scale**2, root.weight))
    close(own.input_gram(root)[0], FactoredJacobian(a, g).input_gram(root)[0])
    wanted = np.einsum("ncd,d,mkd->ncmk", dense, variances[0], dense)
    roots = own.diagonal_roots(variances[0], True)
    close(sum(np.einsum("ncd,mkd->ncmk", r, r) for r in roots), wanted, atol=1e-13)
    roots = own.diagonal_roots(variances[0], False)
    close(sum(r @ r.swapaxes(1, 2) for r in roots), np.einsum("ncnk->nck", wanted), atol=1e-13)


def test_padded_positions_are_not_counted():
    indices, g = np.array([[1, 2, 0], [2, 0, 0]]), np.ones((2, 1, 3, 1))
    own = IndexedJacobian.of(indices, g * [[[[1], [1], [0]]], [[[1], [1], [0]]]], 3)
    counts, total = own.without_padding([indices == 0], own).input_squares(extend.Root())
    assert (counts.tolist(), total) == ([1, 1, 2], 4)


def tied(function, bias=False):
    model = Custom(
        function, embed=nn.Embedding(ENTRIES, WIDTH), head=nn.Linear(WIDTH, ENTRIES, bias=bias)
    )
    model.head.weight = model.embed.weight
    return model.double()


def language_model(m, x):
    return m.head(mixed(m.embed(x)))


def with_two_look_ups(m, x):
    return m.head(mixed(m.embed(x) * m.embed(x.flip(1)))[:, -1])


@pytest.mark.usefixtures("never_row_by_row")
@pytest.mark.parametrize(
    "structure",
    [
        *("kron", "ekfac", "diag", "full"),
        extend.Kronecker(largest_factor=5),
        extend.CorrectedKronecker(largest_factor=5),
    ],
    ids=str,
)
@pytest.mark.parametrize(("function", "bias"), [(language_model, False), (with_two_look_ups, True)])
def test_a_tied_table_equals_brute_force(function, bias, structure):
    x, name = tokens(length=3), getattr(structure, "name", structure)
    laplace, exact, jacobian = fitted(tied(function, bias), x, structure)
    assert laplace.structures == {"embed.weight": name if name is structure else f"{name}-diag"}
    check_exact(laplace, x, exact, jacobian, name)


def tied_terms(transposed):
    """An embedding and a dense layer on one weight, and their positions as ``(n, c, t, 4, 7)``."""
    table, one_hot, g = indexed_pair(3)
    rng, shape = np.random.default_rng(2), (7, 4) if transposed else (4, 7)
    dense = FactoredJacobian(
        rng.normal(size=(3, 2, shape[1])), rng.normal(size=(3, 2, 2, shape[0]))
    )
    products = np.einsum("ncto,nti->nctio" if transposed else "ncto,nti->nctoi", dense.g, dense.a)
    products = np.concat([np.einsum("ncto,nti->nctoi", g, one_hot), products], axis=2)
    return add_jacobians([(table, False), (dense, transposed)], (4, 7)), products


def test_an_index_outside_the_table_uses_no_entry():
    own = IndexedJacobian.of(np.array([[2, -1, 2]]), np.ones((1, 1, 3, 1)), 3)
    assert own.dense().tolist() == [[[0.0, 0.0, 2.0]]]


def test_a_use_and_its_transpose_add_up():
    use = FactoredJacobian(np.array([[[1.0, 2.0]]]), np.array([[[[1.0, 0.0]]]]))
    both = add_jacobians([(use, False), (use, True)], (2, 2))
    assert both.dense().tolist() == [[[2.0, 2.0, 2.0, 0.0]]]


@pytest.mark.parametrize("transposed", [False, True])
def test_a_tied_jacobian_is_the_sum_even_in_bands(transposed):
    own, products = tied_terms(transposed)
    dense, rng = products.sum(2).reshape(3, 2, 28), np.random.default_rng(1)
    v, z, variances = rng.normal(size=(28, 3)), rng.normal(size=(3, 2, 3)), rng.random((2, 28))
    close(own.dense(), dense)
    close(own.times(v), dense @ v)
    close(own.transpose_times(z), np.einsum("ncd,ncr->dr", dense, z))
    close(stack_rows([own.rows(slice(k, k + 1)) for k in range(3)]).dense(), dense)
    previous = bnncore.set_memory_limit(8 * 30)  # less than one row
    try:
        close(own.squares(extend.Root()), (dense**2).sum((0, 1)))
        close(own.weigh(variances), dense**2 @ variances.T)
    finally:
        bnncore.set_memory_limit(previous)


def partial_traces(matrix):
    blocks = matrix.reshape(4, 7, 4, 7)
    return np.concat([np.einsum("oipi->op", blocks), np.einsum("oioj->ij", blocks)], axis=None)


@pytest.mark.parametrize("transposed", [False, True])
def test_tied_factors_keep_both_partial_traces(transposed):
    own, products = tied_terms(transposed)
    kron, weight, total = extend.Kronecker(), np.array([0.5, 0.0, 3.0]), None
    for rows in (slice(0, 1), slice(1, 3)):
        total = kron.accumulate(total, own.rows(rows), extend.Root(weight=weight[rows]), None)
    wanted = partial_traces(np.einsum("nctoi,nctpj,n->oipj", products, products, weight))
    close(partial_traces(total.matrix()), wanted, atol=1e-12)


def test_batches_that_reach_only_one_use_add_to_tied_ones():
    own, _ = tied_terms(False)
    kron, root, alone = extend.Kronecker(), extend.Root(), own.terms[1].jacobian
    both, one = kron.gather(own, root, None), kron.gather(alone, root, None)
    wanted = partial_traces(both.matrix()) + partial_traces(one.matrix())
    close(partial_traces((both + one).matrix()), wanted)
    close(partial_traces(kron.accumulate(one, own, root, None).matrix()), wanted)
    further = kron.accumulate(both, alone, extend.Root(continued=True), None).matrix()
    positions = np.einsum("ncto,nti->nctoi", alone.g, alone.a)
    close(np.trace(further), np.trace(both.matrix()) + (positions**2).sum())


def test_rows_that_go_alone_keep_a_tied_table_in_factors():
    def routed(m, x):  # the rows of a batch cannot be told apart, and some skip the look-up
        h, chosen = torch.ones(len(x), WIDTH).double() * x[:, :1].sin(), x[:, 0] > 3
        if chosen.any():
            h[chosen] = mixed(m.embed(x[chosen])).sum(1)
        return m.head(h)

    x = tokens()
    laplace, exact, jacobian = fitted(tied(routed), x, "ekfac")
    assert laplace.structures == {"embed.weight": "ekfac"}
    check_exact(laplace, x, exact, jacobian, "ekfac")


def test_a_tied_posterior_is_saved_and_continued(tmp_path):
    x, model = tokens(), tied(language_model)
    data = batches(3, x, x.flip(0))
    settings = {"likelihood": "classification", "structure": extend.Kronecker(largest_factor=5)}
    bnncore.save(tmp_path / "half", fit_laplace(model, data[:1], **settings))
    continued = attach(bnncore.load(tmp_path / "half"), model).update(data[1:])
    whole = fit_laplace(model, data, **settings)
    assert continued.structures == whole.structures == {"embed.weight": "kron-diag"}
    close(continued.predict(x).variance, whole.predict(x).variance)


def test_a_table_that_was_fitted_without_factors_still_predicts():
    x, model = tokens(), tied(language_model)
    tap, data = TorchTap(model, "all"), [(x, x.flip(0))]
    tap.parts = (extend.Part.other("embed.weight", model.embed.weight),)
    given = {"likelihood": "classification", "prior_precision": 1.0}
    saved = extend.fit_tap(tap, data, **given).detach()
    wanted = fit_laplace(model, data, structure="diag", **given)
    close(attach(saved, model).predict(x).variance, wanted.predict(x).variance)


def test_a_prior_may_name_a_layer_by_its_parameters():
    x, prior = tokens(), {"embed.weight": 2.0, "head.weight": 3.0, "head.bias": 3.0}
    laplace = fit_laplace(
        classifier(), [(x, x[:, 0] % 4)], likelihood="classification", subset="all"
    )
    assert laplace.with_prior(prior).prior_precision == {"embed": 2.0, "head": 3.0}
    with pytest.raises(bnncore.InvalidValueError, match="one layer"):
        laplace.with_prior(prior | {"head.bias": 4.0})

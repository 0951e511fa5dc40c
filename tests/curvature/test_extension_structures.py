"""A structure from outside needs one method, and its operator two."""

import ast
from pathlib import Path

import numpy as np
import pytest
import torch
from extensions import Shrunk, Strongest, diagonal_structure, operator_structure, variant
from torch import nn
from unit_level import fit_torch as fit_laplace

import bnncore
from bnn_conformance.extensions import check_structure
from bnncore import LaplaceApproximation, LayerJacobian, Summary, extend
from bnncore.curvature.full import FullCurvature
from bnncore.curvature.kronecker import KroneckerCurvature
from bnncore.curvature.qr import QR
from bnncore.jacobians.factored import DirectJacobian

CORE = Path(bnncore.__file__).parent


def subclass_names(base):
    own = [cls for cls in base.__subclasses__() if cls.__module__.startswith("bnncore.")]
    return {cls.__name__: cls.__module__ for cls in own} | {
        name: module for cls in own for name, module in subclass_names(cls).items()
    }


def test_no_file_asks_which_likelihood_or_structure_another_file_gave_it():
    bases = (extend.Likelihood, extend.Structure, extend.Curvature)
    homes = {name: home for base in bases for name, home in subclass_names(base).items()}
    names = {
        "regression",
        "classification",
        "binary",
        "full",
        "qr",
        "diag",
        "kron",
        "lowrank",
        "ekfac",
    }
    for path in CORE.parent.rglob("*.py"):
        module = ".".join(path.relative_to(CORE.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "isinstance":
                tested = {own.id for own in ast.walk(node.args[1]) if isinstance(own, ast.Name)}
                assert all(homes.get(name, module) == module for name in tested), (
                    path,
                    node.lineno,
                )
            if isinstance(node, ast.Compare):
                texts = {own.value for own in ast.walk(node) if isinstance(own, ast.Constant)}
                assert not texts & names, (path, node.lineno)


@pytest.mark.parametrize("like", [None, torch.zeros(())], ids=["numpy", "torch32"])
@pytest.mark.parametrize(
    "structure",
    [
        extend.Full(),
        QR(),
        extend.Diagonal(),
        extend.Kronecker(),
        extend.CorrectedKronecker(),
        extend.LowRank(),
        Shrunk(),
        Strongest(),
    ],
    ids=lambda own: own.name,
)
def test_right_structures_pass_the_check(structure, like):
    check_structure(structure, like=like)


def squares(rows):
    return np.sum(rows**2, axis=0)


def recounted(self, jacobian, root, earlier):
    inputs, _ = jacobian.input_gram(extend.Root(weight=root.weight))
    return KroneckerCurvature(inputs, jacobian.output_gram(root), jacobian.input_gram(root)[1])


def factor_with(**methods):
    def factorize(self, *arguments):
        right = extend.DiagonalOperator.factorize(self, *arguments)
        return variant(type(right), right.basis, right.variances, **methods)

    return {"factorize": factorize}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: diagonal_structure(lambda j, r: j.squares(r) / j.shape[0]), "sums, not means"),
        (lambda: diagonal_structure(lambda j, r: squares(j.matrix())), "row of weight 2"),
        (lambda: diagonal_structure(lambda j, r: j.squares(r) - 30), "the eigenvalue -"),
        (lambda: diagonal_structure(lambda j, r: j.squares(r)[1:]), "but the blocks have"),
        (lambda: diagonal_structure(lambda j, r: j.squares(r)), "Pass saves=False"),
        (lambda: variant(extend.Structure, gather=recounted), "come in two parts"),
        (lambda: variant(extend.Structure, gather=lambda s, j, r, e: j.squares(r)), "a Curvature"),
        (lambda: operator_structure(diagonal=lambda self: 2 * self.values), r"diagonal\(\)"),
        (lambda: operator_structure(eigenvalues=lambda self, p, f: self.values), "eigenvalues"),
        (lambda: operator_structure(**factor_with(log_det=lambda self: np.ones(()))), "log_det"),
        (lambda: operator_structure(**factor_with(color=lambda self, z: z)), "color"),
    ],
)
def test_the_check_finds_a_broken_structure(make, words):
    with pytest.raises(AssertionError, match=words):
        check_structure(make())


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2)).double()
    x, y = torch.randn(12, 2).double(), torch.randn(12, 2).double()
    return model, [(x[:5], y[:5]), (x[5:], y[5:])]


@pytest.mark.parametrize("structure", [Shrunk(0.25), Strongest()], ids=lambda own: own.name)
def test_a_network_gets_each_layers_block_from_an_iterator(structure):
    model, batches = network()
    settings = {"likelihood": "regression", "subset": "all"}
    full = fit_laplace(model, batches, structure="full", **settings).posterior.summary
    laplace = fit_laplace(model, iter(batches), structure=structure, **settings)
    assert set(laplace.structures.values()) == {structure.name}
    for block, span in zip(laplace.posterior.summary.curvature, np.s_[:9, 9:], strict=True):
        exact = full.curvature[0].matrix().numpy()[span, span]
        large = np.diag(exact) > np.diag(exact).mean()
        kept = 0.25 if structure.passes == 1 else np.outer(large, large)
        np.testing.assert_allclose(block.matrix(), exact * np.maximum(kept, np.eye(len(exact))))
    tuned = laplace.tune(per_layer=True).tune(validation=batches).tune(leave_one_out=batches)
    assert tuned.predict(batches[0][0], joint=True).sample(3, rng=0).shape == (3, 5, 2)


def test_a_loaded_summary_goes_on_with_its_own_structure(tmp_path):
    j, y = np.random.default_rng(0).normal(size=(6, 3)), np.ones(6)
    first = Summary.of(j[:2], y[:2], y[:2], structure=Shrunk(0.0))
    bnncore.save(tmp_path / "file", first)
    total = bnncore.load(tmp_path / "file").add(j[2:], y[2:], y[2:])
    np.testing.assert_allclose(total.curvature[0].matrix(), np.diag(squares(j)))
    with pytest.raises(bnncore.ShapeError, match="differs in keep"):
        first + Summary.of(j, y, y, structure=Shrunk(0.5))
    twice = Summary.of(j, y, y, structure=Strongest())
    for call in (lambda: twice + twice, lambda: twice.add(j, y, y)):
        with pytest.raises(bnncore.InvalidValueError, match="does not add over batches"):
            call()


def test_blocks_may_cover_any_runs_of_layers():
    rng = np.random.default_rng(0)
    parts = {name: rng.normal(size=(20, size)) for name, size in zip("abc", (2, 3, 5), strict=True)}
    j, y = np.hstack(list(parts.values())), rng.normal(size=20)
    whole = Summary.of(parts, 0 * y, y)
    blocks = tuple(FullCurvature(own.T @ own) for own in (j[:, :5], j[:, 5:]))
    summary = Summary(whole.layers, blocks, whole.likelihood, whole.totals)
    prior = {"a": 1.0, "b": 2.0, "c": 3.0}
    posterior = LaplaceApproximation.from_summary(
        rng.normal(size=10), summary, prior_precision=prior
    )
    same = np.equal.outer(*[np.arange(10) < 5] * 2)
    inverse = np.linalg.inv(j.T @ j * same + np.diag([1] * 2 + [2] * 3 + [3] * 5))
    np.testing.assert_allclose(posterior.predict(parts, y).variance, np.diag(j @ inverse @ j.T))
    tuned = posterior.tune(per_layer=True)
    for name in prior:
        for factor in (0.98, 1.02):
            near = tuned.prior_precision | {name: tuned.prior_precision[name] * factor}
            assert (
                tuned.with_prior(near).log_marginal_likelihood() < tuned.log_marginal_likelihood()
            )


def test_a_rotated_last_layer_has_the_squares_of_its_dense_form():
    rng = np.random.default_rng(0)
    a, logits = rng.normal(size=(9, 4)), rng.normal(size=(9, 3))
    summary = Summary.of(
        LayerJacobian(a), logits, [0] * 9, likelihood="classification", structure="kron"
    )
    basis, _ = summary.curvature[0].operator().factor(1.0).diagonal_form()
    rotated = DirectJacobian(a[:, None], 3).rotated(basis)
    p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    hessians = p[:, :, None] * (np.eye(3) - p[:, None, :])
    wanted = np.einsum("nci,ncb,nbi->i", rotated.dense(), hessians, rotated.dense())
    np.testing.assert_allclose(rotated.squares(extend.SoftmaxRoot(np.sqrt(p))), wanted, atol=1e-13)


def test_a_count_that_is_a_setting_is_named_when_it_does_not_add():
    @bnncore.extend.record
    class Counted(bnncore.extend.Curvature):
        total: np.ndarray
        rows: int

    with pytest.raises(bnncore.InvalidValueError, match=r"settings \{'rows': 3\}"):
        Counted(np.ones(2), 3) + Counted(np.ones(2), 4)

"""Each layer may have a structure of its own."""

import numpy as np
import pytest
import torch
from torch import nn
from torch_models import batches, brute_force, gauss_newton, make
from unit_level import fit_torch as fit_laplace

import bnncore
from bnn_adapters.torch import attach
from bnncore import LaplaceApproximation, LayerJacobian, Summary

close = np.testing.assert_allclose
SETTINGS = {"likelihood": "regression", "subset": "all"}


def network():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2), nn.LayerNorm(2, eps=1))
    model = nn.Sequential(body, nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2)).double()
    nn.init.normal_(body[3].bias)
    return model, torch.randn(9, 2).double(), torch.randn(9, 2).double()


def matrix(laplace):
    return laplace.curvature @ torch.eye(len(laplace.mean)).double()


def test_each_block_is_that_of_a_fit_of_its_own():
    model, x, y = network()
    chosen = {"0": "full", "0.0.weight": "ekfac", "3": "lowrank", "*": "diag"}
    laplace = fit_laplace(model, batches(4, x, y), structure=chosen, **SETTINGS)
    wanted = ["ekfac"] * 2 + ["full"] * 4 + ["diag"] * 2 + ["lowrank"] * 2
    assert list(laplace.structures.values()) == wanted
    alone = [
        fit_laplace(model, [(x, y)], likelihood="regression", subset=subset, structure=structure)
        for subset, structure in (("0.0", "ekfac"), (["0.2", "0.3"], "full"), ("1", "diag"))
    ]
    outputs, jacobian = brute_force(model, x, ["3.weight", "3.bias"])
    last = gauss_newton("regression", outputs, jacobian, y)
    close(matrix(laplace), torch.block_diag(*map(matrix, alone), last), atol=1e-10)
    jacobian = brute_force(model, x, list(laplace.structures))[1]
    variance = torch.einsum("ncd,de,nce->nc", jacobian, laplace.covariance(), jacobian)
    close(laplace.predict(x).variance, variance)
    assert (
        laplace.tune(per_layer=True).log_marginal_likelihood() > laplace.log_marginal_likelihood()
    )


def test_updates_and_files_keep_the_structures(tmp_path):
    model, x, y = network()
    settings = SETTINGS | {"structure": {"0": "full", "3": "diag"}}
    first = fit_laplace(model, [(x[:2], y[:2])], **settings)
    bnncore.save(tmp_path / "first", first)
    continued = attach(bnncore.load(tmp_path / "first"), model).update([(x[2:], y[2:])])
    whole = fit_laplace(model, [(x, y)], **settings)
    assert list(continued.structures.values()) == ["full"] * 6 + ["kron"] * 2 + ["diag"] * 2
    close(continued.covariance(), whole.covariance(), atol=1e-12)


def test_a_tied_weight_goes_by_either_name():
    model, x = make("tied")
    data = [(x, torch.zeros(len(x), 3))]
    laplace = fit_laplace(model, data, structure={"head.weight": "full", "*": "kron"}, **SETTINGS)
    assert laplace.structures == {"embed.weight": "full", "head.bias": "diag"}
    with pytest.raises(bnncore.InvalidValueError, match="one layer"):
        fit_laplace(model, data, structure={"head": "full", "embed": "diag"}, **SETTINGS)


@pytest.mark.parametrize(
    ("structure", "words"),
    [
        ({"0.O": "diag"}, r"'0\.O'.* such as \['0\.[023]"),
        ({"1": "diag"}, "not among those that are fitted"),
        ({0: "diag"}, "must be names of layers"),
        ({"0": "dense"}, "structure must be one of"),
        ({"0.0.weight": "kron", "0.0.bias": "diag"}, "one layer"),
    ],
)
def test_what_names_no_layer_is_refused(structure, words):
    model, x, y = network()
    with pytest.raises(bnncore.InvalidValueError, match=words):
        fit_laplace(model, [(x, y)], likelihood="regression", subset="0", structure=structure)


def test_jax_takes_prefixes_of_paths(jax):
    from unit_level import fit_jax as fit_laplace

    def apply(p, x):
        return jax.numpy.tanh(x @ p["body"]["w"]) @ p["head"]["w"]

    params = {"body": {"w": jax.numpy.eye(2)}, "head": {"w": jax.numpy.ones((2, 1))}}
    data = [(np.eye(2), np.ones((2, 1)))]
    laplace = fit_laplace(apply, params, data, structure={"head": "full"}, **SETTINGS)
    assert laplace.structures == {"body/w": "kron", "head/w": "full"}


def test_arrays_couple_only_neighbours():
    rng = np.random.default_rng(0)
    a, y, (p, q, r) = rng.normal(size=(9, 2)), rng.normal(size=9), rng.normal(size=(3, 9, 2))
    layers = {"p": p, "q": q, "a": LayerJacobian(a), "r": r}
    summary = Summary.of(layers, 0 * y, y, structure={"a": "kron"})
    assert [[name for name, _ in block] for block in summary.layout.blocks] == [
        ["p", "q"],
        ["a"],
        ["r"],
    ]
    for block, x in zip((summary + summary).curvature, (np.hstack([p, q]), a, r), strict=True):
        close(block.matrix(), 2 * x.T @ x)


def test_separate_full_blocks_are_not_taken_for_the_exact_matrix():
    x, y = np.arange(1.0, 5)[:, None], np.arange(1.0, 5)
    summary = Summary.of(dict.fromkeys("abc", x), 0 * y, y, structure=dict.fromkeys("abc", "full"))
    with pytest.raises(bnncore.InvalidValueError, match="exact curvature"):
        LaplaceApproximation.from_summary(np.zeros(3), summary).at_mode()

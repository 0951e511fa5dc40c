"""Kronecker fits of all layers, against curvlinops and against their own unavoidable products.

The models and their 4,000 rows are those of networks.py, and the batches are already in memory.
The sides take turns in one process. curvlinops leaves out its check that the model is
deterministic, and is told the number of rows, so that it reads them no more often than it must.
"""

import argparse

import torch
from common import race, show
from curvlinops import EKFACLinearOperator, KFACLinearOperator
from networks import lenet, mlp, prepare
from torch import nn

from bnn_adapters.torch import fit_laplace

ROWS, CLASSES = 4000, 10
MODELS = {"mlp": mlp, "lenet": lenet}
# Our settings, the peer's Fisher, and the target for each model.
FITS = {
    "exact": ({"structure": "kron"}, "type-2", {"mlp": "3", "lenet": "2.2"}),
    "sampled": ({"structure": "kron", "output_samples": 1}, "mc", dict.fromkeys(MODELS, "1.5")),
    "ekfac": ({"structure": "ekfac"}, "type-2", dict.fromkeys(MODELS, "3")),
}


def ours(model, batches, fit):
    options = {
        "likelihood": "classification",
        "subset": "all",
        "prior_precision": 1.0,
        "progress": False,
    }
    return fit_laplace(model, batches, **options, **FITS[fit][0])


def theirs(model, batches, fit):
    """The peer's Kronecker factors. Those of "ekfac" are already decomposed."""
    operator = (EKFACLinearOperator if fit == "ekfac" else KFACLinearOperator)(
        model,
        nn.CrossEntropyLoss(reduction="sum"),
        list(model.parameters()),
        batches,
        check_deterministic=False,
        fisher_type=FITS[fit][1],
        num_per_example_loss_terms=1,
        separate_weight_and_bias=False,
        num_data=ROWS,
    )
    if fit == "ekfac":
        operator.compute_kronecker_factors()
        operator.compute_eigenvalue_correction()
        return []
    operator.compute_kronecker_factors()
    return [*operator._input_covariances.values(), *operator._gradient_covariances.values()]


def multiplications(model, x, fit):
    """Those that a fit cannot avoid, with half of each symmetric product and no eigenvectors."""
    total, directions = 0, 1 if fit == "sampled" else CLASSES - 1
    for layer in model:
        x = layer(x)
        if not hasattr(layer, "weight"):
            continue
        out, width = len(layer.weight), layer.weight[0].numel() + 1
        positions = x[0].numel() // out
        passes = positions * out * width * (1 + directions * bool(total))  # none goes to the inputs
        total += passes + positions * (width**2 + directions * out**2) / 2
        if fit == "ekfac":  # a second pass, with the cheaper way to turn the Jacobian
            rows = directions * out * width
            by_factor = positions * (width**2 + directions * out**2)
            by_factor += out * width if positions == 1 else positions * rows
            total += passes + min(by_factor, rows * (positions + out + width))
    return ROWS * total


def compare(name, fit):
    model, loader, x = prepare(MODELS[name])
    batches, square = list(loader), torch.randn(2048, 2048)
    factors = theirs(model, batches, "sampled")
    own, peer, vectors, product = race(
        lambda: ours(model, batches, fit),
        lambda: theirs(model, batches, fit),
        lambda: [torch.linalg.eigh(factor) for factor in factors],
        lambda: square @ square,
        rounds=3 if (name, fit) == ("lenet", "ekfac") else 7,
    )
    same = peer if fit == "ekfac" else peer + vectors
    figures = f"{same / own:.2f} times ({own:.3f} s, {same:.3f} s)"
    show(f"{name}, {fit}: both with eigenvectors", figures, FITS[fit][2][name])
    if fit != "ekfac":
        show("  the peer without its eigenvectors", f"{peer / own:.2f} times ({peer:.3f} s)")
    floor = multiplications(model, x[:1], fit) * product / len(square) ** 3
    figures = f"{own / floor:.1f} and {own / (floor + vectors):.1f} times ({floor:.3f} s)"
    show("  ours over the products alone, and with the eigenvectors", figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--fits", nargs="*", choices=FITS, default=list(FITS))
    arguments = parser.parse_args()
    for name in arguments.models:
        for fit in arguments.fits:
            compare(name, fit)

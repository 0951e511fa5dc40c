"""One of everything that can be saved, and a number from each. Run it to add files to a folder."""

import sys
from pathlib import Path

import numpy as np

import bnncore

GRID = np.arange(1.0, 25).reshape(12, 2)
X = np.asfortranarray(np.sin(GRID**2))
Y, LABELS = np.cos(3 * X[:, 0]) + X[:, 1], np.arange(12) % 3
NETWORK = bnncore.MLP(
    (np.cos(GRID[:3, [0, 1, 0]] * [1, 2, 3]), np.sin(GRID[:6].reshape(3, 4))), "tanh"
)


def posterior(convert, structure, rows=12, likelihood="classification", prior=0.5, noise=1.0):
    outputs, jacobian = convert(NETWORK).linearize(convert(X[:rows]))
    targets = convert(
        LABELS[:rows] * 1.0 if likelihood == "classification" else np.eye(3)[LABELS[:rows]]
    )
    noise = convert(noise) if np.ndim(noise) else noise
    summary = bnncore.Summary.of(
        jacobian,
        outputs,
        targets,
        likelihood=likelihood,
        structure=structure,
        rank=4,
        noise_variance=noise,
    )
    prior = convert(prior) if isinstance(prior, np.ndarray) else prior
    return bnncore.LaplaceApproximation.from_summary(
        convert(NETWORK).weights, summary, prior_precision=prior
    )


OBJECTS = {
    "full": lambda c: posterior(c, "full", likelihood="regression", noise=np.array([1.0, 2, 3])),
    "rows": lambda c: posterior(c, "full", 2, prior=np.linspace(1, 2, 21)),
    "qr": lambda c: posterior(c, "qr", likelihood="binary"),
    "qr_wide": lambda c: posterior(c, "qr", 2),
    "diag": lambda c: posterior(c, "diag"),
    "kron": lambda c: posterior(c, "kron", prior={"0": 2.0, "1": 0.5}),
    "lowrank": lambda c: posterior(c, "lowrank"),
    "summary": lambda c: posterior(c, "kron").summary,
    "curvature": lambda c: posterior(c, "full").summary.curvature[0],
    "mlp": lambda c: c(NETWORK),
    "pbp": lambda c: bnncore.ProbabilisticBackpropagation([2, 3, 1]).fit(c(X), c(Y), 2),
    "regressor": lambda c: bnncore.LaplaceRegressor(3, members=2, steps=11).fit(c(X), c(Y)),
}


def observe(obj, convert):
    """Numbers that depend on all of an object, also on what only later calls use."""
    x = convert(X)
    if isinstance(obj, bnncore.MLP):
        results = [obj(x)]
    elif isinstance(obj, bnncore.Summary):
        results = [obj.totals, *(block.matrix() for block in obj.curvature)]
    elif isinstance(obj, bnncore.LaplaceApproximation):
        outputs, jacobian = convert(NETWORK).linearize(x)
        results = [
            obj.predict(jacobian, outputs).total_variance,
            obj.with_prior(3).log_marginal_likelihood(),
        ]
    elif isinstance(obj, bnncore.LaplaceRegressor):
        results = [obj.predict(x).log_prob(convert(Y)), obj.relevance]
    elif isinstance(obj, bnncore.ProbabilisticBackpropagation):
        results = [
            obj.predict(x).log_prob(convert(Y)),
            obj.state.estimator().partial_fit(x, convert(Y)).predict(x).mean,
        ]
    else:
        results = [obj.matrix()]
    return np.concatenate([np.ravel(bnncore.to_backend(result, "numpy")) for result in results])


def torch_model():
    import torch

    model = torch.nn.Sequential(
        torch.nn.Linear(2, 3), torch.nn.LayerNorm(3), torch.nn.Linear(3, 3)
    ).double()
    torch.nn.utils.vector_to_parameters(
        torch.arange(27.0).double() * 5 % 7 / 4 - 0.75, model.parameters()
    )
    return model


if __name__ == "__main__":
    from bnn_adapters.torch import fit_laplace

    folder, expected = Path(sys.argv[1]), {}
    folder.mkdir(parents=True)  # files of a released version are never written again
    for name, build in OBJECTS.items():
        obj = build(lambda x: x)
        bnncore.save(folder / f"{name}.safetensors", obj)
        expected[name] = observe(obj, lambda x: x)
    laplace = fit_laplace(torch_model(), [(X, LABELS)], likelihood="classification", subset="all")
    bnncore.save(folder / "network.safetensors", laplace)
    np.savez(folder / "expected.npz", network=laplace.predict(X).probs.numpy(), **expected)

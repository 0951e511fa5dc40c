"""Train a variational network in torch."""

import diabetes
import torch

import bnn_adapters.torch as bnn
import bnncore

torch.manual_seed(0)
x, y = torch.tensor(diabetes.x), torch.tensor(diabetes.y)
model = torch.nn.Sequential(
    bnn.BayesianLinear(10, 16, 0.3), torch.nn.ReLU(), bnn.BayesianLinear(16, 1, 0.3)
)
likelihood = bnn.GaussianLikelihood(0.0)
optimizer = torch.optim.Adam([*model.parameters(), *likelihood.parameters()], lr=0.01)

for rows in diabetes.batches:
    nll = likelihood(model(x[rows]), y[rows])
    elbo = bnncore.negative_elbo(
        nll, bnn.total_kl(model), batch_size=len(rows), dataset_size=len(x)
    )
    optimizer.zero_grad()
    elbo.loss.backward()
    optimizer.step()

noise = likelihood.get_noise_sigma() ** 2
diabetes.report(bnn.predict_monte_carlo(model, torch.tensor(diabetes.test_x), noise_variance=noise))

"""Learn a prior for each layer while an MNIST network trains, with no validation data.

The same network is also trained under the first prior, held fixed. Needs mlxtend.
"""

import argparse

import torch
from mlxtend.data import mnist_data
from torch import nn

from bnn_adapters.torch import LearntPrior, fit_laplace

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--epochs", type=int, default=60)
parser.add_argument("--every", type=int, default=2, help="epochs between updates of the prior")
options = parser.parse_args()

images, labels = mnist_data()
order = torch.randperm(5000, generator=torch.Generator().manual_seed(0))
inputs, labels = torch.tensor(images / 255).float()[order], torch.tensor(labels)[order]
x, y, test_x, test_y = inputs[:2000], labels[:2000], inputs[3000:], labels[3000:]


def train(learn):
    torch.manual_seed(options.seed)
    model = nn.Sequential(
        nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    optimizer, prior = torch.optim.Adam(model.parameters()), LearntPrior.of(model)
    for epoch in range(1, options.epochs + 1):
        for rows in torch.randperm(len(x)).split(100):
            optimizer.zero_grad()
            # The loss is a mean over rows, so the penalty is divided by their number too.
            loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
            (loss + prior.penalty(model) / len(x)).backward()
            optimizer.step()
        if learn and epoch % options.every == 0:
            laplace = fit_laplace(
                model, [(x, y)], likelihood="classification", subset="all", prior_precision=1.0
            )
            prior, laplace = prior.update(laplace)
            if epoch % (5 * options.every) == 0:
                precisions = [round(float(p), 1) for p in laplace.prior_precision.values()]
                evidence = laplace.log_marginal_likelihood() / len(x)
                print(f"epoch {epoch}: log evidence per row {evidence:.3f}, priors {precisions}")
    with torch.no_grad():
        return nn.functional.cross_entropy(model(test_x), test_y)


learnt, fixed = train(learn=True), train(learn=False)
print(f"test log loss: {learnt:.3f} with learnt priors, {fixed:.3f} with the precision 1")

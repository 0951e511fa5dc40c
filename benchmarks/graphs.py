"""A graph's nodes in forward passes, and the memory of a loader's prediction."""

import torch
from common import extra_memory, isolated, once, race, show
from torch import nn
from torch_geometric.nn import GCNConv

from bnn_adapters.torch import fit_laplace


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = GCNConv(1433, 16), GCNConv(16, 7)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


def nodes(count):
    """Cora's shape, with a twentieth of the nodes labelled."""
    model, labels = Network(), torch.randint(7, (count,)).where(torch.rand(count) < 0.05, -100)
    graph = torch.randn(count, 1433), torch.randint(count, (2, 4 * count))

    def fit():
        return fit_laplace(model, [(graph, labels)], likelihood="classification")

    laplace = fit()
    plain, exact, drawn = race(
        torch.no_grad()(lambda: model(*graph)),
        lambda: fit().predict(graph),
        lambda: laplace.predict(graph, weight_samples=8, rng=0),
        rounds=3,
    )
    each = f"{exact:.2f} s, {exact / plain / len(laplace.mean):.2f}"
    show(f"{count} nodes: fit and prediction, in passes for each weight", each, "2")
    show(f"{count} nodes: weight_samples=8, in passes", f"{drawn / plain:.1f}", "30")
    return exact


def loader_memory(rows=100_000, batch=500):
    model = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    x = torch.randn(batch, 784)
    laplace = fit_laplace(model, [(x, torch.randint(10, (batch,)))], likelihood="classification")
    laplace.predict(x)
    batches = (torch.randn(batch, 784) for _ in range(rows // batch))
    return once(lambda: extra_memory(lambda: laplace.predict(batches)))


if __name__ == "__main__":
    torch.manual_seed(0)
    small, large = nodes(2700), nodes(27_000)
    show("Ten times the nodes", f"{large / small:.1f} times", "15")
    seconds, extra = isolated(loader_memory)
    show(
        "predict(loader): 314 MB of inputs, a result of 12 MB",
        f"{extra / 1e6:.0f} MB, {seconds:.1f} s",
    )

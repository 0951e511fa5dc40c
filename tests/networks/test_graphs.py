"""Batches that cannot be cut into rows, against dense algebra."""

from collections import namedtuple

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import bnn_adapters.jax
import bnncore
from bnn_adapters.torch import attach, fit_laplace

geometric = pytest.importorskip("torch_geometric")
Data, DataLoader = geometric.data.Data, geometric.loader.DataLoader


class Network(nn.Module):
    """It takes a graph, or its tensors. With a `head`, it pools each graph."""

    def __init__(self, outputs, head=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = geometric.nn.GCNConv(4, 6), geometric.nn.GCNConv(6, outputs)
        self.head, self.calls = nn.Linear(outputs, 1) if head else None, []
        self.double().register_forward_hook(lambda *_, calls=self.calls: calls.append(1))

    def forward(self, x, edge_index=None, batch=None):
        if edge_index is None:
            x, edge_index, batch = x.x, x.edge_index, x.batch
        h = self.second(self.first(x, edge_index).tanh(), edge_index)
        return self.head(geometric.nn.global_mean_pool(h.tanh(), batch))[:, 0] if self.head else h


def graph(nodes, **targets):
    edges = torch.randint(nodes, (2, 3 * nodes))
    return Data(x=torch.randn(nodes, 4).double(), edge_index=edges, **targets)


def jacobian(model, data, laplace):
    chosen = {k: p.detach() for k, p in model.named_parameters() if k in laplace.structures}
    found = torch.func.jacrev(lambda own: torch.func.functional_call(model, own, data))(chosen)
    return torch.cat([found[k].flatten(-p.ndim) for k, p in chosen.items()], -1).detach()


def tunes_saves_and_attaches(laplace, model, batches, x, path, **unpack):
    tuned = laplace.tune(validation=batches).tune(method="evidence")
    bnncore.save(path, tuned)
    again = attach(bnncore.load(path), model, **unpack)
    assert torch.allclose(again.predict(batches).variance, tuned.predict(x).variance)


FORMS = {
    "an object": lambda b: (b, b.y),
    "tensors": lambda b: ((b.x, b.edge_index, b.batch), b.y),
    "a dict": lambda b: ({"x": b.x, "edge_index": b.edge_index, "batch": b.batch}, b.y),
}


@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize("form", FORMS)
def test_graph_regression(form, subset, tmp_path):
    model, unpack = Network(3, head=True), FORMS[form]
    graphs = [graph(3 + k % 5, y=torch.randn(1).double()) for k in range(13)]
    loader, every = DataLoader(graphs, 6), geometric.data.Batch.from_data_list(graphs)
    given = {
        "likelihood": "regression",
        "subset": subset,
        "prior_precision": 2.0,
        "noise_variance": 0.5,
    }
    laplace = fit_laplace(model, loader, unpack=unpack, **given)
    assert len(laplace.structures) == (6 if subset == "all" else 2)
    j = jacobian(model, every, laplace)
    covariance = torch.linalg.inv(j.T @ j / 0.5 + 2 * torch.eye(j.shape[1]))
    assert torch.allclose(laplace.predict(loader).variance, (j @ covariance * j).sum(1), 1e-9, 0)
    listed = fit_laplace(model, [unpack(batch) for batch in loader], **given)
    assert torch.allclose(listed.covariance(), covariance, 0, 1e-10)
    tunes_saves_and_attaches(
        laplace, model, loader, unpack(every)[0], tmp_path / "file", unpack=unpack
    )
    assert (
        fit_laplace(
            model, loader, unpack=unpack, likelihood="regression", subset=subset
        ).noise_variance
        > 0.1
    )


@pytest.mark.parametrize("labelled", [3, 25])  # by backward passes, and by forward ones
@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_node_classification(subset, labelled, tmp_path):
    model, data, mask = Network(3), graph(40), torch.arange(40) < labelled
    y = torch.randint(3, (40,))
    batches, given = (
        [(data, y.where(mask, -100))],
        {"likelihood": "classification", "subset": subset},
    )
    laplace = fit_laplace(model, batches, prior_precision=2.0, **given)
    assert len(laplace.structures) == (4 if subset == "all" else 2)
    j, p = jacobian(model, data, laplace), model(data).softmax(1).detach()[mask]
    middle = p.diag_embed() - p[:, None] * p[..., None]
    gram = torch.einsum("nci,ncd,ndj->ij", j[mask], middle, j[mask])
    covariance = torch.linalg.inv(gram + 2 * torch.eye(len(gram)))
    assert torch.allclose(laplace.predict(data).variance, (j @ covariance * j).sum(-1), 1e-9, 0)
    masked = fit_laplace(
        model, [((data.x, data.edge_index), y, mask)], prior_precision=2.0, **given
    )
    assert torch.allclose(masked.covariance(), covariance, 0, 1e-10)
    v = torch.randn(len(gram)).double()
    assert torch.allclose(laplace.gauss_newton(batches) @ v, gram @ v)
    offsets = laplace.sample(2, rng=0) - laplace.mean
    assert torch.allclose(
        laplace.sample_functions(2, rng=0)(data), model(data) + (j @ offsets.T).permute(2, 0, 1)
    )
    tunes_saves_and_attaches(
        fit_laplace(model, batches, **given), model, batches, data, tmp_path / "file"
    )


def test_the_passes_do_not_grow_with_the_nodes(monkeypatch):
    counts, grad = [], torch.autograd.grad
    for nodes in 300, 3000:
        model, data = Network(7), graph(nodes)
        monkeypatch.setattr(
            torch.autograd, "grad", lambda *a, own=model, **k: own.calls.append(1) or grad(*a, **k)
        )
        laplace = fit_laplace(
            model, [(data, torch.randint(7, (nodes,)))], likelihood="classification"
        )
        laplace.predict(data)
        counts.append(len(model.calls))
        laplace.predict(data, weight_samples=8, rng=0)
        assert len(model.calls) - counts[-1] < 8
    assert max(counts) < 2 * len(laplace.mean)


@pytest.mark.long
def test_a_dense_adjacency_and_a_jax_graph_agree(jax):
    Graph = namedtuple("Graph", "nodes senders receivers extra")
    rng = np.random.default_rng(0)
    x, edges, y = rng.normal(size=(12, 3)), rng.integers(12, size=(2, 30)), rng.integers(2, size=12)
    params, adjacency = (
        {"a": rng.normal(size=(3, 4)), "b": rng.normal(size=(4, 2))},
        np.zeros((12, 12)),
    )
    np.add.at(adjacency, (edges[1], edges[0]), 0.3)

    def apply(params, graph):
        def spread(h):
            return 0.3 * jax.ops.segment_sum(h[graph.senders], graph.receivers, len(h))

        return spread(jnp.tanh(spread(graph.nodes @ params["a"])) @ params["b"])

    class Dense(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = (nn.Parameter(torch.tensor(own)) for own in params.values())

        def forward(self, x, adjacency):
            return adjacency @ (adjacency @ x @ self.a).tanh() @ self.b

    inputs = Graph(x, *edges, None)
    for subset in "last_layer", "all":
        given = {"likelihood": "classification", "subset": subset}
        ours = bnn_adapters.jax.fit_laplace(apply, params, [(inputs, y)], **given)
        theirs = fit_laplace(Dense(), [((x, adjacency), y)], **given)
        ours = bnn_adapters.jax.attach(ours.detach(), apply, params)
        variances = (
            ours.with_prior(1.0).predict(inputs).variance,
            theirs.with_prior(1.0).predict((x, adjacency)).variance,
        )
        np.testing.assert_allclose(*variances, 1e-9)


def test_mistakes_are_named():
    model, data = Network(3), graph(9, y=torch.randint(3, (9,)))
    for unpack, words in [
        (None, "unpack=lambda"),
        (lambda b: (b, b.label), "unpack cannot read this Data: AttributeError"),
        (lambda b: b, r"unpack must return \(inputs, targets\)"),
        (lambda b: (b, b.y[:4]), r"targets has shape \(4,\)"),
    ]:
        with pytest.raises(bnncore.BnnError, match=words):
            fit_laplace(model, [data], likelihood="classification", unpack=unpack)
    model.first.register_forward_hook(lambda _, __, h: nn.functional.dropout(h))
    with pytest.raises(bnncore.InvalidValueError, match="random"):
        fit_laplace(model, [(data, data.y)], likelihood="classification")


def test_texts_and_dicts_of_a_heterogeneous_graph_reach_the_model():
    class Letters(nn.Linear):
        def forward(self, texts):
            return super().forward(torch.tensor([[len(own), 1.0] for own in texts]))

    class Kinds(nn.Linear):
        def forward(self, nodes, edges):
            return super().forward(nodes["a"][edges["a", "b"][0]])

    kinds = (
        {"a": torch.tensor([[1.0, 1], [2, 1], [3, 1]])},
        {("a", "b"): torch.tensor([[0, 2], [0, 1]])},
    )
    j = torch.tensor([[1.0, 1], [3, 1]])
    wanted = (j @ torch.linalg.inv(j.T @ j + torch.eye(2)) * j).sum(1, keepdim=True)
    given = {"likelihood": "regression", "prior_precision": 1.0, "noise_variance": 1.0}
    for kind, x in (Letters, ["a", "abc"]), (Kinds, kinds):
        laplace = fit_laplace(kind(2, 1, bias=False), [(x, torch.zeros(2))], **given)
        torch.testing.assert_close(laplace.predict(x).variance, wanted)

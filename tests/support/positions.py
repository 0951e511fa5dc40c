"""Small models with tokens or pixels, and their posteriors by brute force."""

import torch
from torch import nn
from torch.nn import functional
from unit_level import fit_torch as fit_laplace


class Language(nn.Module):
    """One layer of attention over at most eight tokens, which looks ahead unless it is causal."""

    def __init__(self, causal=True, classes=7):
        super().__init__()
        self.causal, self.embed = causal, nn.Embedding(7, 4).requires_grad_(False)
        self.query, self.value, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, classes)

    def forward(self, input_ids, attention_mask=None):
        x, length = self.embed(input_ids), input_ids.shape[1]
        seen = torch.ones(length, length, dtype=torch.bool)
        seen = seen.tril() if self.causal else seen
        seen = seen if attention_mask is None else seen & attention_mask.bool()[:, None]
        scores = (self.query(x) @ x.mT).masked_fill(~seen, -1e9)
        return self.head(torch.tanh(x + scores.softmax(-1) @ self.value(x)))


def seeded(make, *args, **kwargs):
    torch.manual_seed(0)
    return make(*args, **kwargs).double()


def pixels(classes=3):
    return nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, classes, 1))


def sentences(lengths=(5, 2, 4), classes=None):
    """A batch that is padded at the end, with the tokens themselves or with tags as its labels."""
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(7, (len(lengths), max(lengths)), generator=generator)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    labels = ids if classes is None else torch.randint(classes, ids.shape, generator=generator)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels.where(mask, -100)}


def unpadded(batch):
    return [
        {key: x[row : row + 1, :length] for key, x in batch.items() if key != "attention_mask"}
        for row, length in enumerate(batch["attention_mask"].sum(1))
    ]


def jacobian(model, inputs, names):
    """The outputs, and their Jacobian ``(*outputs.shape, d)`` in the named parameters."""
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else ((inputs,), {})
    kwargs = {key: x for key, x in kwargs.items() if key not in ("labels", "sample_weight")}
    free = {name: p.detach() for name, p in model.named_parameters() if name in names}

    def outputs(parameters):
        return torch.func.functional_call(model, parameters, args, kwargs)

    values = outputs(free).detach()
    parts = torch.func.jacrev(outputs)(free).values()
    return values, torch.cat([x.detach().flatten(values.ndim) for x in parts], -1)


def gauss_newton(model, inputs, names, loss):
    """``J' H J`` for the Hessian ``H`` of a `loss` of the outputs, and the loss itself."""
    values, matrix = jacobian(model, inputs, names)
    hessian = torch.func.hessian(loss)(values).reshape(values.numel(), -1)
    matrix = matrix.flatten(0, -2)
    return matrix.T @ hessian @ matrix, loss(values)


def covariance(laplace, model, inputs, choose=lambda x: x):
    """The covariance of the chosen outputs under a posterior's own dense covariance."""
    values, matrix = (choose(x) for x in jacobian(model, inputs, laplace.structures))
    matrix = matrix.flatten(0, -2)
    return values, matrix @ laplace.covariance() @ matrix.T


def token_loss(labels, weight=1.0, by_class=None, **options):
    def loss(logits):
        own = functional.cross_entropy(logits.mT, labels, by_class, reduction="none", **options)
        return (weight * own).sum()

    return loss


def dense(laplace):
    return laplace.curvature @ torch.eye(len(laplace.mean), dtype=laplace.mean.dtype)


def log_likelihood(laplace):
    summary = laplace.posterior.summary
    return summary.likelihood.log_likelihood(summary.totals, True)


def assert_fits(laplace, model, inputs, loss):
    """The curvature of a full posterior and its log-likelihood are those of this loss."""
    matrix, value = gauss_newton(model, inputs, laplace.structures, loss)
    torch.testing.assert_close(dense(laplace), matrix, rtol=1e-9, atol=1e-11)
    torch.testing.assert_close(log_likelihood(laplace), -value, rtol=1e-10, atol=0)


def fit(model, batches, structure="full", subset="all", likelihood="classification", **options):
    return fit_laplace(
        model, batches, likelihood=likelihood, structure=structure, subset=subset, **options
    )


def by_hand(batch):
    return batch | {"labels": functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)}

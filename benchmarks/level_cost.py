"""What choosing the prior, the noise and the temperature adds to a fit whose numbers are given.

Each case runs in a process of its own. The first fit there includes JAX's compilations.
"""

import argparse
import itertools

import numpy as np
from common import extra_memory, isolated, once, show

WIDTHS = 784, 256, 128


def dense(outputs):
    import networks
    from torch import nn

    return nn.Sequential(*networks.mlp()[:-1], nn.Linear(WIDTHS[-1], outputs))


def lenet(outputs):
    import networks

    return networks.lenet()


def resnet(outputs):
    """ResNet-18's layers, on images of 32 x 32."""
    import transformers
    from torch import nn

    sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "layer_type": "basic"}
    config = transformers.ResNetConfig(num_labels=outputs, **sizes)
    head = nn.Unflatten(1, (1, 28, 28)), nn.Conv2d(1, 3, 1, padding=2)
    return nn.Sequential(*head, transformers.ResNetForImageClassification(config))


def in_torch(build):
    def prepare(x, y, outputs):
        import torch

        from bnn_adapters.torch import fit_laplace

        torch.manual_seed(0)
        model, batches = build(outputs).eval(), [torch.from_numpy(own).split(256) for own in (x, y)]
        return lambda **options: fit_laplace(model, [*zip(*batches, strict=True)], **options)

    return prepare


def in_jax(x, y, outputs):
    import flax.linen as flax
    import jax

    from bnn_adapters.jax import fit_laplace

    hidden = [own for width in WIDTHS[1:] for own in (flax.Dense(width), flax.relu)]
    net = flax.Sequential([*hidden, flax.Dense(outputs)])
    params = net.init(jax.random.key(0), x[:1])
    batches = [(x[k : k + 250], y[k : k + 250]) for k in range(0, len(x), 250)]
    return lambda **options: fit_laplace(net.apply, params, batches, **options)


# The model, the likelihood, the outputs, and the subset.
CASES = {
    "classes": (in_torch(dense), "classification", 10, "last_layer"),
    "classes-all": (in_torch(dense), "classification", 10, "all"),
    "1000-classes": (in_torch(dense), "classification", 1000, "last_layer"),
    "regression": (in_torch(dense), "regression", 1, "last_layer"),
    "20-outputs": (in_torch(dense), "regression", 20, "last_layer"),
    "lenet": (in_torch(lenet), "classification", 10, "last_layer"),
    "resnet": (in_torch(resnet), "classification", 10, "last_layer"),
    "jax-classes": (in_jax, "classification", 10, "last_layer"),
    "jax-regression": (in_jax, "regression", 1, "all"),
}


def measure(case, rows):
    """Seconds and bytes of a fit with given numbers, and of a first and a later default fit."""
    (prepare, likelihood, outputs, subset), rng = CASES[case], np.random.default_rng(0)
    x, given = rng.standard_normal((rows, WIDTHS[0]), np.float32), {"prior_precision": 1.0}
    y = rng.integers(outputs, size=rows)
    if likelihood == "regression":
        y, given = np.sin(x[:, :outputs]), given | {"noise_variance": 1.0}
    fit, options = prepare(x, y, outputs), {"likelihood": likelihood, "subset": subset}
    runs = [
        once(lambda own=own: extra_memory(lambda: fit(**options, **own)))
        for own in (given, given, {}, {})
    ]
    return runs[1:]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    for case, rows in itertools.product(parser.parse_args().cases, (4000, 40_000)):
        (seconds, memory), first, later = isolated(measure, case, rows)
        more = f"{first[0] - seconds:.1f} s, later {later[0] - seconds:.1f} s"
        show(
            f"{case}, {rows:,} rows: a fit of {seconds:.2f} s",
            f"{more}; {(max(first[1], later[1]) - memory) / 1e6:.0f} MB",
            f"{max(5, seconds):.0f} s; 500 MB",
        )

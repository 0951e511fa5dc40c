"""The public functions and methods, small and large, each over a floor in the same library.

A floor is the plain formula, which checks nothing. The arguments are backends and groups, and the
worst ratios are listed last. Fits, training and sampling have benchmarks of their own.
"""

import math
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from common import isolated, once, open_backend, show
from scipy import stats

import bnncore
from bnncore import LaplaceApproximation, Prediction, Summary, likelihoods, metrics
from bnncore.backend import get_backend

BACKENDS, SIZES = ("numpy", "torch", "jax"), ("small", "large")


def matrices(on):
    xp, d = on.xp, on.size(9, 1100)
    root, b, mean = on.normal(2 * d, d), on.normal(d, 3), on.normal(d)
    a, factor = root.T @ root, xp.linalg.cholesky
    kept = bnncore.CholeskyFactor.of(a)
    yield "cholesky", lambda: bnncore.cholesky(a), lambda: factor(a)
    yield "cholesky_inverse", lambda: bnncore.cholesky_inverse(a), lambda: xp.linalg.inv(a)
    yield "cholesky_solve", lambda: bnncore.cholesky_solve(a, b), lambda: xp.linalg.solve(a, b)
    yield "CholeskyFactor.solve", lambda: kept.solve(b), lambda: a @ (a @ b)

    def log_det():
        return 2 * xp.sum(xp.log(xp.linalg.diagonal(factor(a))))

    yield "cholesky_log_det", lambda: bnncore.cholesky_log_det(a), log_det
    yield (
        "gaussian_kl_full",
        lambda: bnncore.gaussian_kl_full(mean, a, prior_covariance=3.0),
        lambda: (xp.linalg.trace(a) / 3 + mean @ mean / 3 - d + d * math.log(3) - log_det()) / 2,
    )
    other = on.normal(2 * d, d // 2)
    yield (
        "kfac_factors",
        lambda: bnncore.kfac_factors(root, other),
        lambda: (root.T @ root / (2 * d), other.T @ other / (2 * d)),
    )
    m, v, w, u = root, root**2, a, a**2
    yield (
        "linear_moments",
        lambda: bnncore.linear_moments(m, v, w, u),
        lambda: (m @ w.T, v @ (w * w).T + (m * m + v) @ u.T),
    )


def losses(on):
    xp, (n, c) = on.xp, on.size((40, 3), (70_000, 13))
    f, y, std, labels = on.normal(n, c), on.normal(n, c), xp.exp(on.normal(n, c)), on.labels(n, c)
    loss, slope = bnncore.negative_log_likelihood, bnncore.negative_log_likelihood_gradient

    def logs():
        shifted = f - xp.max(f, axis=1, keepdims=True)
        return shifted - xp.log(xp.sum(xp.exp(shifted), axis=1, keepdims=True))

    def at(x):
        return xp.take_along_axis(x, labels[:, None], axis=1)

    def units():
        return xp.astype(labels[:, None] == xp.arange(c), f.dtype)

    yield (
        "gaussian_nll",
        lambda: bnncore.gaussian_nll(f, y, std=std),
        lambda: xp.sum(((y - f) / std) ** 2 / 2 + xp.log(std)),
    )
    squared = partial(loss, f, y, likelihood="regression")
    yield "negative_log_likelihood", squared, lambda: xp.sum((y - f) ** 2) / 2
    classes = {"likelihood": "classification"}
    yield "the same for classes", lambda: loss(f, labels, **classes), lambda: -xp.sum(at(logs()))
    yield "its gradient", lambda: slope(f, labels, **classes), lambda: xp.exp(logs()) - units()
    p = xp.exp(logs())
    yield "log_loss", lambda: metrics.log_loss(p, labels), lambda: -xp.mean(at(xp.log(p)))
    yield "brier_score", lambda: metrics.brier_score(p, labels), lambda: xp.sum((p - units()) ** 2)

    def binned():
        top, right = xp.max(p, axis=1), xp.astype(xp.argmax(p, axis=1) == labels, p.dtype)
        inside = xp.astype(xp.ceil(15 * top)[:, None] == xp.arange(1, 16), p.dtype)
        return xp.sum(xp.abs((top - right) @ inside)) / n

    yield "calibration_error", lambda: metrics.calibration_error(p, labels), binned
    yield "reliability", lambda: metrics.reliability(p, labels), binned


def posteriors(on):
    xp, (n, d) = on.xp, on.size((30, 7), (3000, 700))
    j, r, w, new = on.normal(n, d), on.normal(n), on.normal(d), on.normal(n // 3, d)
    posterior, gram, eye = LaplaceApproximation.fit(w, j, r), j.T @ j, xp.eye(d, dtype=j.dtype)
    summary, mean, h = Summary.of(j, r, r), r[: n // 3], gram + eye
    root = xp.linalg.cholesky(xp.linalg.inv(h))

    def factored(x=gram):
        return xp.linalg.cholesky(x + eye)

    def fitted():
        return factored(j.T @ j), j.T @ r

    def joint():
        white = new @ root
        return white @ white.T

    yield "fit", lambda: LaplaceApproximation.fit(w, j, r), fitted
    batches = [(j[k::3, :], r[k::3]) for k in range(3)]
    yield "fit_batches", lambda: LaplaceApproximation.fit_batches(w, batches), fitted
    yield "Summary.of", lambda: Summary.of(j, r, r), lambda: (j.T @ j, j.T @ r)
    yield "Summary.add", lambda: summary.add(j, r, r), lambda: (gram + j.T @ j, j.T @ r)
    yield "Summary + Summary", lambda: summary + summary, lambda: (gram + gram, w + w)
    yield "from_summary", lambda: LaplaceApproximation.from_summary(w, summary), factored
    yield "with_prior", lambda: posterior.with_prior(2.0), factored
    yield "update", lambda: posterior.update(j[:1, :], r[:1]), factored
    yield "at_mode", posterior.at_mode, lambda: (root @ (root.T @ w), gram @ w)
    yield "tune", posterior.tune, lambda: xp.linalg.eigvalsh(gram)
    yield "predict", lambda: posterior.predict(new, mean), lambda: xp.sum((new @ root) ** 2, axis=1)
    yield "predict(joint=True)", lambda: posterior.predict(new, mean, joint=True), joint
    yield "covariance", posterior.covariance, lambda: xp.linalg.inv(h)
    yield "marginal_variances", posterior.marginal_variances, lambda: xp.linalg.inv(h)
    yield "sample", lambda: posterior.sample(n // 3, rng=0), lambda: on.draw(new) @ root.T + w
    yield "precision.solve", lambda: posterior.precision.solve(w), lambda: root @ (root.T @ w)
    yield "precision @", lambda: posterior.precision @ w, lambda: h @ w
    with tempfile.TemporaryDirectory() as folder:
        ours, raw = Path(folder, "ours"), Path(folder, "raw.npy")
        host = np.stack([on.wait(h)] * 2)
        yield "save", lambda: bnncore.save(ours, posterior), lambda: np.save(raw, host)
        yield "load", lambda: bnncore.load(ours, backend=on.name), lambda: on.make(np.load(raw))
    narrowed = partial(bnncore.convert, posterior, dtype=xp.float32)
    yield "convert", narrowed, lambda: [xp.astype(x, xp.float32) for x in (gram, h)]


def gaussians(on):
    xp, n = on.xp, on.size(50, 400_000)
    mean, y, variance = on.normal(n), on.normal(n), xp.exp(on.normal(n))
    own = Prediction(mean, variance, variance[0])

    def std():
        return xp.sqrt(variance + variance[0])

    def cdf():
        return on.ops.erfc((mean - y) / (math.sqrt(2) * std())) / 2

    def ends():
        half = 1.96 * std()
        return mean - half, mean + half

    def covered():
        return xp.mean(xp.astype(xp.abs(y - mean) < 1.96 * std(), y.dtype))

    def crps():
        z = (y - mean) / (s := std())
        return s * (z * (1 - on.ops.erfc(z / math.sqrt(2))) + 0.8 * xp.exp(-z * z / 2) - 0.56)

    yield "interval", own.interval, ends
    yield "quantile", lambda: own.quantile(0.1), lambda: mean - 1.28 * std()
    yield "cdf", lambda: own.cdf(y), cdf
    yield "log_prob", lambda: own.log_prob(y), lambda: ((y - mean) / (s := std())) ** 2 + xp.log(s)
    yield "crps", lambda: metrics.crps(own, y), crps
    yield "interval_coverage", lambda: metrics.interval_coverage(own, y), covered
    yield "sample_targets", lambda: own.sample_targets(1, rng=0), lambda: mean + std() * on.draw(y)


def mixtures(on):
    """A prediction from draws, over one evaluation of each member by SciPy."""
    xp, (s, n) = on.xp, on.size((20, 10), (150, 300))
    draws = 1 + 0.3 * on.normal(s, n)
    counts, host = xp.floor(xp.exp(draws[0, :])) + 1, np.exp(on.wait(draws))
    logits, pairs = on.normal(s, n, 7), xp.stack([draws, -0.7 + 0.1 * on.normal(s, n)], axis=-1)

    def averaged():
        p = xp.exp(logits - xp.max(logits, axis=-1, keepdims=True))
        p = p / xp.sum(p, axis=-1, keepdims=True)
        return xp.mean(p, axis=0), xp.mean(xp.sum(p * xp.log(p), axis=-1), axis=0)

    def parts():
        return metrics.entropy_parts(Prediction.from_draws(logits, likelihood="classification"))

    yield "from_draws and entropy_parts", parts, averaged
    for name, likelihood, peer in [
        ("Gaussian", likelihoods.Gaussian(0.5), stats.norm(host)),
        ("Poisson", likelihoods.Poisson(), stats.poisson(host)),
        ("NegativeBinomial", likelihoods.NegativeBinomial(), stats.nbinom(2, 2 / (2 + host))),
        ("Gamma", likelihoods.Gamma(), stats.gamma(2, scale=host)),
        ("StudentT", likelihoods.StudentT(), stats.t(4, host)),
    ]:
        outputs = pairs if name in ("NegativeBinomial", "Gamma") else draws
        own, y = Prediction.from_draws(outputs, likelihood=likelihood), on.wait(counts)
        density = getattr(peer, "logpdf", None) or peer.logpmf
        yield f"{name} log_prob", partial(own.log_prob, counts), partial(density, y)
        yield f"{name} cdf", partial(own.cdf, counts), partial(peer.cdf, y)
        yield f"{name} interval", own.interval, partial(peer.interval, 0.95)
        yield f"{name} sample_targets", partial(own.sample_targets, s, rng=0), peer.rvs
        few = Prediction.from_draws(outputs[:, : n // 10, ...], likelihood=likelihood)
        yield f"{name} crps of a tenth", partial(few.crps, counts[: n // 10]), partial(peer.cdf, y)


def chains(on):
    """Over one ranking of the draws."""
    draws = on.normal(*on.size((100, 2, 3), (1500, 4, 130)))
    pooled = on.xp.reshape(draws, (-1, draws.shape[2])).T * 1
    for function in bnncore.split_r_hat, bnncore.effective_sample_size:
        yield function.__name__, partial(function, draws), lambda: on.xp.argsort(pooled)


def layers(on):
    xp, (n, d) = on.xp, on.size((4, 10), (300, 600))
    x, w, classes = on.normal(n, d), on.normal(d, d), bnncore.layer_classes(on.name)
    made = {"dtype": x.dtype, "rng": 0}
    layer, net = classes["BayesianLinear"](d, d, **made), classes["PBPNet"]([d, d, 1], **made)

    def drawn():
        return x @ w.T + xp.sqrt((x * x) @ (on.ops.softplus(w) ** 2).T) * on.draw(x)

    def divergence():
        std = on.ops.softplus(w)
        return xp.sum((std * std + w * w) / 2 - xp.log(std))

    yield "BayesianLinear", lambda: layer(x, rng=0), drawn
    yield "kl_divergence", layer.kl_divergence, divergence
    yield "PBPNet", lambda: net.forward_moments(x), lambda: (x @ w.T, (x * x) @ w.T, xp.exp(x))


def networks(on):
    """A torch or JAX model's posterior, over so many of the model's own passes as are needed."""
    if on.name == "numpy":
        return
    xp, (n, d) = on.xp, on.size((16, 12), (900, 300))
    x, y, first, last = on.normal(n, d), on.labels(n, 6), on.normal(d, d) / d, on.normal(d, 6) / d
    options = {"likelihood": "classification", "prior_precision": 1.0, "subset": "all"}
    if on.name == "torch":
        from torch import nn

        from bnn_adapters.torch import fit_laplace

        model = nn.Sequential(nn.Linear(d, d), nn.Tanh(), nn.Linear(d, 6)).double()
        fit = partial(fit_laplace, model, **options)
    else:
        from bnn_adapters.jax import fit_laplace

        fit = partial(fit_laplace, lambda p, x: xp.tanh(x @ p[0]) @ p[1], [first, last], **options)
    laplace = fit(batches := [(x, y)])
    functions, matrix, v = (
        laplace.sample_functions(4, rng=0),
        laplace.gauss_newton(batches),
        laplace.mean,
    )

    def passes(count):
        return lambda: [xp.tanh(x @ first) @ last for _ in range(count)]

    yield "fit_laplace", lambda: fit(batches).posterior, passes(8)
    yield "NetworkLaplace.update", lambda: laplace.update(batches).posterior, passes(8)
    yield "tune(validation=)", lambda: laplace.tune(validation=batches).posterior, passes(9)
    yield "NetworkLaplace.predict", lambda: laplace.predict(x), passes(9)
    yield "predict(samples=30)", lambda: laplace.predict(x, samples=30, rng=0), passes(9)
    yield (
        "predict(weight_samples=4)",
        lambda: laplace.predict(x, weight_samples=4, rng=0),
        passes(5),
    )
    yield "sample_functions, called", lambda: functions(x), passes(5)
    yield "gauss_newton @", lambda: matrix @ v, passes(3)
    yield "sample_parameters", lambda: laplace.sample_parameters(3, rng=0), passes(2)


GROUPS = matrices, losses, posteriors, gaussians, mixtures, chains, layers, networks


def seconds(function, finish):
    """The least time of some calls in a row. NumPy's and SciPy's threads slow each other."""
    times = [once(lambda: finish(function()))[0]]
    while len(times) < 2 or (sum(times[1:]) < 0.2 and len(times) < 50):
        times.append(once(lambda: finish(function()))[0])
    return min(times)


def measure(backend, groups):
    name, make, wait = open_backend(backend)
    ops, rng, found = get_backend(name), np.random.default_rng(5), []
    finish = sys.modules["jax"].block_until_ready if name == "jax" else lambda x: x
    on = SimpleNamespace(name=name, ops=ops, xp=ops.xp, make=make, wait=wait)
    on.normal = lambda *shape: make(rng.standard_normal(shape))
    on.labels = lambda n, c: make(rng.integers(c, size=n))
    on.draw = lambda like: ops.normal(0, like.shape, like)
    for group in (group for group in GROUPS if group.__name__ in groups):
        rows = {}
        for index, size in enumerate(SIZES):
            on.size = lambda *both, index=index: both[index]
            for label, *both in group(on):
                ours, floor = (seconds(own, finish) for own in both)
                rows.setdefault(label, []).append(f"{1e3 * ours:8.2f} ms {ours / floor:6.1f}")
                found.append((ours / floor, size, f"{name}: {label}"))
        for label, cells in rows.items():
            show(f"{name}: {label}", " | ".join(cells))
    return found


if __name__ == "__main__":
    names = [group.__name__ for group in GROUPS]
    backends, groups = ([x for x in own if x in sys.argv] or own for own in (BACKENDS, names))
    ratios = [row for backend in backends for row in isolated(measure, backend, groups)]
    for size in SIZES:
        own = sorted((row for row in ratios if row[1] == size), reverse=True)
        show(f"The median of {len(own)} {size} calls", f"{own[len(own) // 2][0]:.1f}")
        for ratio, _, label in own[:8]:
            show(f"  {label}", f"{ratio:.1f}")

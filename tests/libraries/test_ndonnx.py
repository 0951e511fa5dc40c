"""ndonnx has no adapter and no linalg, and its arrays may be lazy, with unknown lengths."""

import numpy as np
import pytest

import bnncore

ndx, ort = pytest.importorskip("ndonnx"), pytest.importorskip("onnxruntime")
RNG = np.random.default_rng(0)


def rows(*shape):
    return ndx.argument(shape=("rows", *shape), dtype=ndx.float64)


def exported(function, *arguments):
    inputs = {f"x{k}": x for k, x in enumerate(arguments)}
    outputs = {f"y{k}": y for k, y in enumerate(function(*arguments))}
    session = ort.InferenceSession(ndx.build(inputs, outputs).SerializeToString())
    return lambda *arrays: session.run(None, dict(zip(inputs, arrays, strict=True)))


@pytest.mark.parametrize(
    ("structure", "outputs", "seen"), [("full", (), 9), ("full", (2,), 1), ("diag", (), 9)]
)
def test_a_prediction_exports_once_for_any_batch_size(structure, outputs, seen):
    j = RNG.normal(size=(seen, *outputs, 3))
    summary = bnncore.Summary.of(j, j[..., 0], j[..., 1], structure=structure)
    posterior = bnncore.LaplaceApproximation.from_summary(np.ones(3), summary)
    gram = j.reshape(-1, 3).T @ j.reshape(-1, 3)
    covariance = np.linalg.inv((gram if structure == "full" else gram * np.eye(3)) + np.eye(3))

    def predict(jacobian, mean):
        prediction = bnncore.to_backend(posterior, "ndonnx").predict(jacobian, mean)
        return prediction.variance, prediction.interval(0.9)[1], prediction.log_prob(mean)

    run = exported(predict, rows(*outputs, 3), rows(*outputs))
    for count in 1, 7:
        new = RNG.normal(size=(count, *outputs, 3))
        variance, upper, logs = run(new, new[..., 0].copy())
        np.testing.assert_allclose(variance, np.sum(new @ covariance * new, axis=-1), 1e-12)
        np.testing.assert_allclose(upper, new[..., 0] + 1.6448536269514722 * (1 + variance) ** 0.5)
        np.testing.assert_allclose(
            logs, -np.log(2 * np.pi * (1 + variance)).reshape(count, -1).sum(1) / 2
        )


def test_the_elementwise_functions_and_a_network_take_any_batch_size():
    net = bnncore.layer_classes("numpy")["PBPNet"]([2, 1], rng=0)
    lazy = bnncore.layer_classes("ndonnx")["PBPNet"]([2, 1], rng=0)

    def results(x, net=lazy):
        kl = bnncore.gaussian_kl(x, x * x, reduction="none")
        return *bnncore.relu_moments(x, x * x), kl, *net.forward_moments(x)

    x = RNG.normal(size=(5, 2))
    for found, wanted in zip(exported(results, rows(2))(x), results(x, net), strict=True):
        np.testing.assert_allclose(found, wanted, 1e-12)


def test_a_lazy_matrix_is_factored_and_a_failure_is_nan():
    a = ndx.argument(shape=(2, 2), dtype=ndx.float64)
    run = exported(lambda a: [bnncore.cholesky_inverse(a)], a)
    np.testing.assert_allclose(8 * run(np.array([[4.0, 2], [2, 3]]))[0], [[3, -2], [-2, 4]])
    assert np.isnan(run(np.array([[1.0, 2], [2, 1]]))[0]).all()


def test_what_cannot_be_lazy_is_refused_by_name():
    j = ndx.argument(shape=(4, 2), dtype=ndx.float64)
    with pytest.raises(bnncore.BackendError, match=r"ndonnx lacks linalg\.qr"):
        bnncore.LaplaceApproximation.fit(j[0, :], j, j[:, 0], solver="qr")
    with pytest.raises(bnncore.BackendError, match=r"jacobian has the shape \(None, 2\)"):
        bnncore.LaplaceApproximation.fit(j[0, :], rows(2), rows())
    with pytest.raises(bnncore.BackendError, match="reads values"):
        bnncore.to_backend(j, "numpy")

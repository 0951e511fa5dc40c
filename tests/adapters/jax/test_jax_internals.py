"""What the adapter reads of JAX's traces. The session `newest` runs these on the newest JAX.

A change there need not give a wrong number: a layer may lose its Kronecker block, or a cache may
stop hitting. So these tests look at structures and at keys too.
"""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from test_compilation import compiling_at_most

from bnn_adapters.jax import compiling, fit_laplace, speculation
from bnn_adapters.jax.compiling import fingerprint
from bnn_adapters.jax.tap import dense, graph, mixing, operations, program, views
from bnncore import BnnWarning, InvalidValueError

pytestmark = [
    pytest.mark.usefixtures("jax"),  # for float64
    pytest.mark.filterwarnings("error::bnncore.BnnWarning"),
]
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((2, 5, 3))


def stacked(p, x):
    return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, p["w"])[0]


def shared(p, x):
    """Its scan has constants, two carries, slices, and outputs of which one is forwarded."""

    def step(carry, shift):
        h = jnp.tanh(carry[0] @ p["w"] + shift + x)
        return (h, carry[1] + h), (shift, h)

    (_, total), (_, states) = jax.lax.scan(step, (x, x), jnp.arange(3.0) / 4, reverse=True)
    return total + states[1]


def nested(p, x):
    return jax.lax.scan(lambda h, w: (shared({"w": w}, h), None), x, p["w"])[0]


def called(p, x):
    return jax.jit(jax.checkpoint(lambda w: jax.nn.relu(x @ w) + x))(p["w"])


def slope(p, x):
    return jax.grad(lambda x: jnp.tanh(x @ p["w"]).sum())(x)


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))


def fit(apply, params, **options):
    options = {"subset": "all", "prior_precision": 1.0, "noise_variance": 1.0} | options
    return fit_laplace(apply, params, [(X, Y)], likelihood="regression", **options)


@pytest.mark.parametrize(
    ("apply", "shape"),
    [(stacked, (2, 3, 3)), (shared, (3, 3)), (nested, (2, 3, 3)), (called, (3, 3))],
)
def test_weights_in_scans_and_calls_keep_their_blocks_and_equal_dense_algebra(apply, shape):
    params = {"w": RNG.standard_normal(shape) / 2}
    jacobian = np.reshape(jax.jit(jax.jacrev(apply))(params, X)["w"], (Y.size, -1))
    covariance = np.linalg.inv(jacobian.T @ jacobian + np.eye(jacobian.shape[1]))
    full, kron = (fit(apply, params, structure=name) for name in ("full", "kron"))
    np.testing.assert_allclose(full.covariance(), covariance, atol=1e-12)
    assert kron.structures == {"w": "kron"}
    wanted = np.sum(jacobian @ kron.covariance() * jacobian, axis=1)
    np.testing.assert_allclose(kron.predict(X).variance.ravel(), wanted, rtol=1e-10)


def test_every_primitive_that_is_known_by_its_name_still_has_it():
    names = {x.name for x in gc.get_objects() if issubclass(type(x), Primitive)}
    known = {*graph._CALLS, *views.SUMS, *views._SAME, *mixing._ALONG_AN_AXIS, *dense._PICKS}
    known |= {*program._KEEPS_VALUES, *operations._PRIMITIVES, "stop_gradient", "logistic"}
    assert not (known | {"scan", "neg", "div", "exp", "reduce_sum", "custom_vjp_call"}) - names


def test_the_products_of_a_backward_pass_are_told_from_the_models_own():
    nodes = graph.Graph(jax.make_jaxpr(slope)({"w": X[:3]}, X), rules=()).walk()
    assert [node.backward for node in nodes if node.name == "dot_general"] == [False, True]


def test_a_custom_backward_pass_is_noticed_before_forward_mode_fails():
    laplace = fit(lambda p, x: doubled(x @ p["w"]), {"w": X[:3]})
    found = jax.jit(lambda v: laplace.gauss_newton([(X, Y)]) @ v)(jnp.arange(9.0))
    np.testing.assert_allclose(found, np.kron(4 * X.T @ X, np.eye(3)) @ np.arange(9.0))


def key(function):
    return fingerprint(jax.make_jaxpr(lambda x: function(x))(X), with_gradient=True)


def bent(rule):
    function = jax.custom_jvp(lambda z: z)
    function.defjvp(lambda z, dz: (z[0], rule(dz[0])))
    return function


@pytest.mark.parametrize(
    "make",
    [
        lambda k: lambda x: called({"w": k * X[:3]}, x),
        lambda k: lambda x: shared({"w": k * X[:3]}, x),
        lambda k: lambda x: jax.lax.cond(x[0, 0] > 0, lambda: k * x, lambda: x),
        lambda k: bent(lambda dz: k * dz),
    ],
    ids=["calls", "scan", "cond", "derivative"],
)
def test_two_traces_share_a_key_only_if_they_compute_the_same(make):
    first, again, other = (key(make(k)) for k in (2.0, 2.0, 3.0))
    assert first is not None and first == again != other


def no_derivative(_):
    raise RuntimeError("This function has no derivative.")


def test_what_cannot_be_compared_or_kept_has_no_key():
    rng, large, cell = jax.random.key(0), np.ones(2**17), jax.new_ref(jnp.ones(3))
    assert key(doubled) is None
    assert key(bent(no_derivative)) is None
    assert key(lambda x: x * jax.random.normal(rng)) is None
    assert key(lambda x: x * jnp.sum(large)) is None
    assert key(lambda x: x * cell[...]) is None


@pytest.mark.parametrize("part", ["_array_key", "_derivative"])
def test_a_changed_interface_is_not_taken_for_a_trace_without_a_key(part, monkeypatch):
    monkeypatch.setattr(compiling, part, lambda: None)
    with pytest.raises(TypeError, match="positional argument"):
        key(lambda x: jax.nn.relu(x + 1))


def test_a_second_fit_of_a_scan_compiles_nothing():
    def apply(p, x):
        return jax.nn.relu(stacked(p, x))

    first, second = ({"w": jax.device_put(w)} for w in RNG.standard_normal((2, 2, 3, 3)))
    fit(apply, first).predict(X)
    with compiling_at_most(jax, 0):
        fit(apply, second).predict(X)


def test_an_option_that_xla_has_lost_is_reported(monkeypatch):
    assert compiling.quick_jit(lambda x: x + 1, 1)(1) == 2  # with no warning
    jit = jax.jit
    monkeypatch.setattr(
        jax, "jit", lambda f, **given: jit(f, compiler_options={"lost": 1} if given else None)
    )
    with pytest.warns(BnnWarning, match="more slowly.*lost"):
        assert compiling.quick_jit(lambda x: x + 1, 1)(1) == 2


def test_a_step_that_fails_only_under_tracing_is_reported_unless_it_reads_a_value(monkeypatch):
    x = jnp.ones(2)
    assert speculation.speculate(lambda x: float(x[0]), (x,), {}) == 1
    with pytest.raises(ZeroDivisionError):
        speculation.speculate(lambda x: 1 / 0, (x,), {})
    monkeypatch.setattr(speculation, "entries", lambda jaxpr: jaxpr.renamed)
    with pytest.warns(BnnWarning, match="could not compile.*renamed"):
        assert speculation.speculate(lambda x: x.sum(), (x,), {}) == 2


@pytest.mark.parametrize("outer", ["jit", "grad", "vmap", "jit of grad"])
def test_a_jax_prediction_is_the_same_inside_a_transformation(jax, outer):
    from bnn_adapters import jax as own

    def variance(layer, scale):
        def forward(x, _):  # by the row, as in Equinox; the last two terms share the draw
            return jax.vmap(layer)(scale * x) + layer(x) - layer(x)

        x = jax.numpy.ones((1, 3))
        return own.predict_monte_carlo(forward, x, rng=0, samples=3).variance.sum()

    def beside_its_gradient(*arguments):
        return jax.value_and_grad(variance)(*arguments)[0]

    layer, one = own.set_sampling(own.BayesianLinear(3, 1, rng=0), False), jax.numpy.ones(())
    transformed = {
        "jit": jax.jit(variance),
        "grad": beside_its_gradient,
        "vmap": lambda layer, scale: jax.vmap(variance, (None, 0))(layer, scale[None])[0],
        "jit of grad": jax.jit(beside_its_gradient),
    }[outer]
    assert transformed(layer, one) == pytest.approx(float(variance(layer, one)))
    assert variance(layer, one) > 1e-4
    with pytest.raises(InvalidValueError, match="called with rng="):
        own.predict_monte_carlo(jax.checkpoint(lambda x, _: layer(x)), one * np.ones((1, 3)), rng=0)

"""Learning a prior for each layer, and the noise, while a model trains."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Generic, Self, TypeVar, cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept, check_axes, check_number
from bnncore.backend.records import record
from bnncore.backend.transfer import map_arrays
from bnncore.errors import InvalidValueError, NoOptimumError, ShapeError
from bnncore.maths.linalg import add_up
from bnncore.networks.laplace import NetworkLaplace
from bnncore.networks.part import Part
from bnncore.posterior.tuning import by_evidence
from bnncore.typing import A, Array, ArrayLike

T = TypeVar("T")


@record()
class LearntPrior(Generic[A]):
    """A Gaussian prior and a noise that follow the marginal likelihood during training.

    Add `penalty` to the loss at each step, and call `update` with a new fit every few epochs. It
    is immutable, and a pytree, so pass it to a compiled step as an argument. This class takes a
    model as a mapping from names to arrays. Those of the adapters take their own models.

    Attributes
    ----------
    precisions
        The prior precision of each parameter, by name: ``()``, or ``(k,)`` for a parameter that
        holds ``k`` stacked layers.
    noise_variance
        For regression, the variance that the loss should divide the squared errors by.

    Examples
    --------
    >>> import numpy as np
    >>> weights = {"w": np.array([3.0, 4.0])}
    >>> float(LearntPrior.of(weights, precision=2.0).penalty(weights))
    25.0
    """

    precisions: dict[str, A]
    noise_variance: A

    @staticmethod
    def _parameters(model: object) -> Mapping[str, Array]:
        """The model's arrays, under the names that its tap gives them."""
        if not isinstance(model, Mapping):
            raise InvalidValueError(
                f"model must map names to arrays, but is a {type(model).__name__}. For a torch "
                "or JAX model, use the LearntPrior of its adapter."
            )
        return model

    @classmethod
    def _trained(cls, model: object) -> Mapping[str, Array]:
        """Those of them that get a prior."""
        return cls._parameters(model)

    @classmethod
    def of(
        cls, model: object, *, precision: ArrayLike[A] = 1.0, noise_variance: ArrayLike[A] = 1.0
    ) -> Self:
        """Make the prior that training starts with.

        Parameters
        ----------
        model
            The model. Each of its trainable parameters gets a prior, with the mean 0.
        precision
            One number, for every parameter.
        noise_variance
            For regression, one number or one per output, ``(c,)``. Their ratios are kept.

        Returns
        -------
        The prior, on the model's device, and in its dtype or at least in float32.
        """
        trained = cls._trained(model)
        if not trained:
            raise InvalidValueError("model has no trainable parameters.")
        like = cast("A", next(iter(trained.values())))
        call, (start, noise) = accept(precision=precision, noise_variance=noise_variance, like=like)
        check_axes("precision", start)
        start, noise = call.positive("precision", start), call.positive("noise_variance", noise)
        return _constant(cls(dict.fromkeys(trained, start), noise))

    def penalty(self, model: object) -> A:
        """Compute the prior's term in the loss, which is differentiable in the parameters.

        It belongs beside the negative log-likelihood *summed* over all the training rows. Beside
        a batch's mean, divide it by the number of training rows.

        Parameters
        ----------
        model
            The model, with its present parameters.

        Returns
        -------
        Half the sum of each squared parameter times its precision, of shape ``()``.
        """
        named, terms = self._parameters(model), []
        if missing := [name for name in self.precisions if name not in named]:
            raise ShapeError(f"The prior is over {missing}, which this model does not have.")
        for name, precision in self.precisions.items():
            call, (weights,) = accept(like=precision, model=cast("A", named[name]))
            if precision.ndim:
                rows = call.xp.reshape(weights, (precision.shape[0], -1))
                terms.append(call.xp.sum(precision * call.ops.sum_squares(rows)))
            else:  # a product makes no array of squares, and this runs at every step
                flat = call.xp.reshape(weights, (-1,))
                terms.append(precision * call.ops.matmul(flat, flat))
        return 0.5 * add_up(terms)

    def update(
        self, laplace: NetworkLaplace[A], *, rate: float = 0.25, noise: bool = True
    ) -> tuple[Self, NetworkLaplace[A]]:
        """Move towards the maximum of the marginal likelihood at the present weights.

        Parameters
        ----------
        laplace
            A fit to all the training rows, usually with ``subset="all"``. Its own prior and noise
            do not matter, but for the ratios of a noise for each output. Parameters that it leaves
            out keep their precision.
        rate
            The share of the way to go, in the logarithms. The default suits twenty updates or
            more. For only a few, use 1, which goes to the maximum.
        noise
            False keeps the noise as it is.

        Returns
        -------
        The new prior, and `laplace` under that prior and noise.
        """
        if not isinstance(laplace, NetworkLaplace):
            raise InvalidValueError(
                f"laplace must be what fit_laplace returns, not {type(laplace).__name__}."
            )
        if check_number("rate", rate, 0) > 1:
            raise InvalidValueError(f"rate must be at most 1, not {rate!r}.")
        if laplace.posterior.prior_mean is not None:
            raise InvalidValueError(
                "The fit has a prior_mean, but the penalty draws the weights to 0. Fit without one."
            )
        parts, has_noise = laplace._tap.parts, laplace.noise_variance is not None
        before = {part.name: self._precision_of(part) for part in parts}
        variance = self.noise_variance
        if has_noise and noise and (fitted := laplace.noise_variance).ndim:
            xp = backend_of(fitted).xp  # the outputs' ratios are inside the curvature
            variance = fitted * (xp.mean(variance) / xp.mean(fitted))
        start = laplace.with_prior(before, noise_variance=variance if has_noise else None).posterior
        try:
            best = by_evidence(_constant(start), per_layer=True, noise=noise)
        except NoOptimumError as error:
            raise NoOptimumError(
                f"{error} During training, leave such a layer out of the fit's subset, or update "
                "the prior later."
            ) from None

        def towards(old: A, new: A) -> A:
            return old * (new / old) ** rate

        ends = cast("dict[str, A]", best.prior_precision)
        after = {name: towards(own, ends[name]) for name, own in before.items()}
        if has_noise:
            variance = towards(variance, best.noise_variance)
        precisions = self.precisions | _by_parameter(parts, after)
        return (
            replace(self, precisions=precisions, noise_variance=variance),
            laplace.with_prior(after, noise_variance=variance if has_noise else None),
        )

    def _precision_of(self, part: Part) -> A:
        """A layer's precision, which is that of its weight."""
        if unknown := [name for name in part.parameters if name not in self.precisions]:
            raise ShapeError(
                f"The fit covers {unknown}, which this prior does not. Make the prior from the "
                "same model, with the same parameters frozen."
            )
        own = self.precisions[part.parameters[0]]
        return own[part.depth or part.members[0][1] or 0] if own.ndim else own


def _by_parameter(parts: tuple[Part, ...], by_layer: dict[str, A]) -> dict[str, A]:
    """Each parameter's precision, from those of the layers."""
    named, stacks = dict[str, A](), dict[str, dict[int, A]]()
    for part in parts:
        for name, start, shape in part.members:
            if start is not None:
                indices = range(start, start + shape[0])
                stacks.setdefault(name, {}).update(dict.fromkeys(indices, by_layer[part.name]))
            elif part.depth is None:
                named[name] = by_layer[part.name]
            else:
                stacks.setdefault(name, {})[part.depth] = by_layer[part.name]
    return named | {
        name: backend_of(own[0]).xp.stack([own[index] for index in sorted(own)])
        for name, own in stacks.items()
    }


def _constant(obj: T) -> T:
    def cut(x: Array) -> Array:
        return backend_of(x).constant(x)

    return map_arrays(cut, obj)

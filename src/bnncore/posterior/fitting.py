"""The one driver of a fit: passes over labelled runs, whatever they come from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from bnncore.backend.inputs import Call
from bnncore.curvature.base import Curvature, Structure
from bnncore.jacobians.joined import by_block
from bnncore.jacobians.root import Root
from bnncore.likelihoods.base import Likelihood
from bnncore.maths.layout import Layout
from bnncore.posterior.run import Jacobians, Labelled
from bnncore.typing import Array, Rng


class Sums(NamedTuple):
    """The curvature of each block, and the likelihood's totals."""

    curvature: tuple[Curvature, ...]
    totals: Array


class Plan(NamedTuple):
    """What a fit gathers: under which likelihood, in which blocks, and with which structures."""

    likelihood: Likelihood
    layout: Layout
    structures: Sequence[Structure]

    @property
    def passes(self) -> int:
        """How often the data are read."""
        return max(structure.passes for structure in self.structures)


def _score(
    call: Call,
    likelihood: Likelihood,
    flat: tuple[Array, Array, Array | None],
    outputs: Array,
    targets: Array,
    earlier: Array | None,
) -> tuple[Array, Root]:
    """The `earlier` totals with those of a run, and the run's root."""
    totals = likelihood.totals(call, *flat)
    root = likelihood.stored_root(call, outputs, targets)
    return totals if earlier is None else earlier + totals, root


def _gather(
    blocks: list[Curvature | None],
    earlier: list[Curvature | None],
    jacobians: Jacobians,
    root: Root,
    plan: Plan,
    active: list[int],
) -> list[Curvature | None]:
    """The `blocks`, with these rows added to those that are `active` in this pass."""
    parts, blocks = by_block(plan.layout, jacobians), list(blocks)
    for k in active:
        blocks[k] = plan.structures[k]._added(blocks[k], parts[k], root, earlier[k])
    return blocks


def fit(
    call: Call,
    plan: Plan,
    read: Callable[[], Iterable[Labelled]],
    like: Array,
    *,
    onto: Sums | None = None,
    rng: Rng = 0,
    after_pass: Callable[[Array], None] | None = None,
) -> Sums:
    """Sum the runs that `read` gives, of which there must be at least one.

    `read` is called once for each pass, and `after_pass` is then shown that pass's totals. The
    rows' weights are applied here, so that no likelihood's root and no structure deals with them.
    A plan of one pass may add `onto` earlier sums.
    """
    likelihood, layout, structures = plan
    results = [
        own.start(size, like, rng) for own, size in zip(structures, layout.sizes, strict=True)
    ]
    for index in range(plan.passes):
        active = [k for k, structure in enumerate(structures) if index < structure.passes]
        blocks: list[Curvature | None] = [*onto.curvature] if onto else [None] * len(structures)
        totals = onto.totals if onto else None
        for labelled in read():
            run, targets, weight = labelled
            totals, root = call.ops.speculate(
                _score, call, likelihood, labelled.flat(), run.outputs, targets, totals
            )
            for jacobians, rest in run.under(
                root if weight is None else replace(root, weight=weight)
            ):
                blocks = call.ops.speculate(
                    _gather, blocks, results, jacobians, rest, plan=plan, active=active
                )
                del jacobians  # or they would outlive the making of the next
        assert totals is not None
        if after_pass:
            after_pass(totals)
        for k in active:
            total = blocks[k]
            assert total is not None
            results[k] = structures[k].finish(total, results[k], index)
    assert totals is not None
    return Sums(tuple(result for result in results if result is not None), totals)

"""Block-diagonal matrices, made of any operators."""

from collections.abc import Sequence

from bnncore.arrays.inputs import Call
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.errors import NotPositiveDefiniteError
from bnncore.maths.linalg import add_up, concat
from bnncore.operators.base import Operator
from bnncore.operators.basis import Basis, Spectrum
from bnncore.operators.factor import Factor, singular
from bnncore.operators.layout import spans_of
from bnncore.typing import Array


def _cut(x: Array, sizes: Sequence[int]) -> list[Array]:
    """The last axis of `x` in runs of these sizes. One number stands for all of them."""
    return [x[..., span] if x.ndim else x for span in spans_of(sizes)]


@record()
class BlockFactor(Factor):
    """The factors of the blocks of a block-diagonal matrix."""

    blocks: tuple[Factor, ...]

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)

    @property
    def draw_size(self) -> int:
        return sum(block.draw_size for block in self.blocks)

    def log_det(self) -> Array:
        return add_up([block.log_det() for block in self.blocks])

    def whiten(self, rows: Array) -> tuple[Array, list[Array]]:
        xp, scaled = backend_of(rows).xp, []
        for block, own in zip(self.blocks, _cut(rows, [b.size for b in self.blocks]), strict=True):
            scale, parts = block.whiten(own)
            scaled += [xp.sqrt(scale) * part for part in parts]
        return xp.ones_like(scale), scaled

    def color(self, draws: Array) -> Array:
        pairs = zip(self.blocks, _cut(draws, [b.draw_size for b in self.blocks]), strict=True)
        return concat([block.color(own) for block, own in pairs], axis=1)

    def solve(self, b: Array) -> Array:
        pairs = zip(self.blocks, spans_of(block.size for block in self.blocks), strict=True)
        return concat([block.solve(b[span, ...]) for block, span in pairs], axis=0)

    def marginals(self) -> Array:
        return concat([block.marginals() for block in self.blocks], axis=0)

    def covariance(self, like: Array) -> Array:
        if len(self.blocks) == 1:
            return self.blocks[0].covariance(like)
        ops, size, bands = backend_of(like), self.size, []
        for block, span in zip(self.blocks, spans_of(b.size for b in self.blocks), strict=True):
            zeros = ops.xp.zeros((block.size, size), dtype=like.dtype, device=ops.device(like))
            parts = [zeros[:, : span.start], block.covariance(like), zeros[:, : size - span.stop]]
            bands.append(ops.xp.concat(parts, axis=1))
        return ops.xp.concat(bands, axis=0)


@record()
class BlockBasis(Basis):
    """The bases of the blocks of a block-diagonal matrix."""

    blocks: tuple[Basis, ...]

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)

    def _by_block(self, x: Array) -> list[tuple[Basis, Array]]:
        sizes = [block.eigenvalues().shape[0] for block in self.blocks]
        return list(zip(self.blocks, _cut(x, sizes), strict=True))

    def eigenvalues(self) -> Array:
        return concat([block.eigenvalues() for block in self.blocks], axis=0)

    def rotate(self, gradients: Array) -> Array:
        pairs = zip(self.blocks, _cut(gradients, [b.size for b in self.blocks]), strict=True)
        return concat([block.rotate(own) for block, own in pairs], axis=-1)

    def unrotate(self, coordinates: Array) -> Array:
        return concat([block.unrotate(own) for block, own in self._by_block(coordinates)], axis=1)

    def marginals(self, variances: Array) -> Array:
        return concat([block.marginals(own) for block, own in self._by_block(variances)], axis=0)

    def log_det(self) -> Array | float:
        return sum(block.log_det() for block in self.blocks)


@record()
class BlockOperator(Operator):
    """A block-diagonal matrix.

    Parameters
    ----------
    blocks
        The operators on its diagonal, in the order of the parameters.
    """

    blocks: tuple[Operator, ...]

    @property
    def _sizes(self) -> list[int]:
        return [block.size for block in self.blocks]

    @property
    def size(self) -> int:
        return sum(self._sizes)

    def __matmul__(self, vectors: Array) -> Array:
        pairs = zip(self.blocks, spans_of(self._sizes), strict=True)
        return concat([block @ vectors[span, :] for block, span in pairs], axis=0)

    def diagonal(self) -> Array:
        return concat([block.diagonal() for block in self.blocks], axis=0)

    def is_singular(self) -> bool:
        return any(block.is_singular() for block in self.blocks)

    def factorize(self, call: Call, prior: Array, noise: Array, previous: Factor | None) -> Factor:
        factors: list[Factor] = []
        for index, own in enumerate(_cut(prior, self._sizes)):
            earlier = None if previous is None else _factors(previous)[index]
            try:
                factors.append(self.blocks[index].factorize(call, own, noise, earlier))
            except NotPositiveDefiniteError as error:
                pivot = sum(self._sizes[:index]) + error.index
                raise NotPositiveDefiniteError(singular(f"pivot {pivot}"), pivot) from None
        return BlockFactor(tuple(factors))

    def _by_block(self, prior: Array, factor: Factor) -> list[tuple[Operator, Array, Factor]]:
        return list(zip(self.blocks, _cut(prior, self._sizes), _factors(factor), strict=True))

    def spectrum(self, prior: Array, factor: Factor) -> Spectrum:
        xp = backend_of(prior).xp
        spectra = [block.spectrum(p, f) for block, p, f in self._by_block(prior, factor)]
        priors = [own * xp.ones_like(basis.eigenvalues()) for basis, own in spectra]
        return Spectrum(BlockBasis(tuple(basis for basis, _ in spectra)), concat(priors, axis=0))

    def eigenvalues(self, prior: Array, factor: Factor) -> Array:
        parts = [block.eigenvalues(p, f) for block, p, f in self._by_block(prior, factor)]
        return concat(parts, axis=0)

    def is_refined(self, before: Factor, after: Factor) -> bool:
        triples = zip(self.blocks, _factors(before), _factors(after), strict=True)
        return any(block.is_refined(old, new) for block, old, new in triples)


def _factors(factor: Factor) -> tuple[Factor, ...]:
    assert isinstance(factor, BlockFactor)
    return factor.blocks

"""Block-diagonal matrices, made of any operators."""

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call
from bnncore.backend.records import record
from bnncore.curvature.operator import Operator
from bnncore.errors import NotPositiveDefiniteError
from bnncore.factors.base import Factor, Spectrum
from bnncore.factors.blocks import BlockBasis, BlockFactor, cut
from bnncore.maths.laplace import singular
from bnncore.maths.layout import spans_of
from bnncore.maths.linalg import concat
from bnncore.typing import Array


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
        for index, own in enumerate(cut(prior, self._sizes)):
            earlier = None if previous is None else _factors(previous)[index]
            try:
                factors.append(self.blocks[index].factorize(call, own, noise, earlier))
            except NotPositiveDefiniteError as error:
                pivot = sum(self._sizes[:index]) + error.index
                raise NotPositiveDefiniteError(singular(f"pivot {pivot}"), pivot) from None
        return BlockFactor(tuple(factors))

    def _by_block(self, prior: Array, factor: Factor) -> list[tuple[Operator, Array, Factor]]:
        return list(zip(self.blocks, cut(prior, self._sizes), _factors(factor), strict=True))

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

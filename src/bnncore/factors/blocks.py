"""The factors and the bases of block-diagonal matrices."""

from collections.abc import Sequence

from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.factors.base import Basis, Factor
from bnncore.maths.layout import spans_of
from bnncore.maths.linalg import add_up, concat
from bnncore.typing import Array


def cut(x: Array, sizes: Sequence[int]) -> list[Array]:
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
        for block, own in zip(self.blocks, cut(rows, [b.size for b in self.blocks]), strict=True):
            scale, parts = block.whiten(own)
            scaled += [xp.sqrt(scale) * part for part in parts]
        return xp.ones_like(scale), scaled

    def color(self, draws: Array) -> Array:
        pairs = zip(self.blocks, cut(draws, [b.draw_size for b in self.blocks]), strict=True)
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
        return list(zip(self.blocks, cut(x, sizes), strict=True))

    def eigenvalues(self) -> Array:
        return concat([block.eigenvalues() for block in self.blocks], axis=0)

    def rotate(self, gradients: Array) -> Array:
        pairs = zip(self.blocks, cut(gradients, [b.size for b in self.blocks]), strict=True)
        return concat([block.rotate(own) for block, own in pairs], axis=-1)

    def unrotate(self, coordinates: Array) -> Array:
        return concat([block.unrotate(own) for block, own in self._by_block(coordinates)], axis=1)

    def marginals(self, variances: Array) -> Array:
        return concat([block.marginals(own) for block, own in self._by_block(variances)], axis=0)

    def log_det(self) -> Array | float:
        return sum(block.log_det() for block in self.blocks)

"""The multi-task Lasso's penalty."""

import dataclasses

import jax

from hdjax.penalties._base import BuiltinPenalty, split_weight
from hdjax.penalties._block_splitting import BlockSplitting
from hdjax.penalties._splitting import Splitting


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class L21(BuiltinPenalty):
    """``lam`` times the sum of the norms of the rows of ``coef (p, k)``."""

    def as_splitting(
        self, lam: jax.Array, weight: jax.Array | None, shape: tuple[int, int]
    ) -> Splitting:
        threshold, allowed = split_weight(lam, weight, shape[0])
        return BlockSplitting(threshold[:, None], allowed[:, None], None, None)

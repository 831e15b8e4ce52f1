"""The Lasso's penalty."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from hdjax._numerics.arithmetic import apply_soft_threshold
from hdjax.penalties._base import BlockPenalty, split_weight
from hdjax.penalties._block_norm import BlockNorm, MatrixEntries


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class L1(BlockPenalty):
    """``lam * sum(abs(coef))``."""

    def as_block_norm(
        self, lam: jax.Array, weight: jax.Array | None, shape: tuple[int, ...]
    ) -> BlockNorm:
        output_count = math.prod(shape[1:])
        threshold, allowed = split_weight(lam, weight, shape[0])
        return L1Norm(threshold.repeat(output_count), allowed.repeat(output_count), None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class L1Norm(BlockNorm):
    """Every column is a block, so the general methods need no square root or quotient."""

    def sum_by_block(self, values: jax.Array) -> jax.Array:
        return values

    def hessian(self, coef: jax.Array) -> MatrixEntries:
        return lambda *_: jnp.zeros((), coef.dtype)

    def get_block_labels(self) -> None:
        return None

    @property
    def support_per_row(self) -> float:
        return 1.25 if self.ridge is None else 1.6  # a Lasso needs no more columns than rows

    @property
    def is_polyhedral(self) -> bool:
        return self.ridge is None

    def get_norms(self, values: jax.Array) -> jax.Array:
        return jnp.abs(values)

    def get_directions(self, coef: jax.Array) -> jax.Array:
        return jnp.sign(coef)

    def shrink(self, values: jax.Array, amount: jax.Array) -> jax.Array:
        return apply_soft_threshold(values, amount)

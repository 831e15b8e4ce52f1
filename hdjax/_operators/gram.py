"""A design that is known only by its Gram matrix."""

import dataclasses

import jax
import jax.numpy as jnp

from hdjax._backends import matmul
from hdjax._numerics.indexing import take_submatrix
from hdjax._operators.base import LinearOperator


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GramOperator(LinearOperator):
    """Represents a vector ``v`` of the rows by ``A.T W v``, so that ``rmatvec`` is the identity."""

    gram: jax.Array  # (p, p) symmetric

    weight = None
    max_capacity = 256  # there is one problem per node, and each clears its own buffers

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.gram), len(self.gram)

    @property
    def gram_diagonal(self) -> jax.Array:
        return jnp.diagonal(self.gram)

    @property
    def stored_gram(self) -> jax.Array:
        return self.gram

    @property
    def stored_columns(self) -> jax.Array:
        return self.gram

    def matvec(self, coef: jax.Array) -> jax.Array:
        return matmul(coef, self.gram)

    def rmatvec(self, values: jax.Array) -> jax.Array:
        return values

    def gram_matvec(self, coef: jax.Array) -> jax.Array:
        return self.matvec(coef)

    def gram_block(self, indices: jax.Array | None) -> jax.Array:
        return take_submatrix(self.gram, indices)

    def gather_columns(self, indices: jax.Array | None) -> jax.Array:
        return self.gram if indices is None else self.gram.at[indices].get(mode="clip")

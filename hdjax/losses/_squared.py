"""The squared loss."""

import dataclasses

import jax
import jax.numpy as jnp

from hdjax._backends import matmul
from hdjax.losses._base import Loss


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Squared(Loss):
    """``sum((y - eta)**2) / (2 n)``, for ``y`` of shape ``(n,)`` or ``(n, k)``."""

    has_diagonal_hessian = True
    is_least_squares = True
    prediction_error_name = "squared error"

    def value(self, y: jax.Array, eta: jax.Array, weight: jax.Array) -> jax.Array:
        return self.prediction_error(y, eta, weight) / 2

    def gradient(self, y: jax.Array, eta: jax.Array, weight: jax.Array) -> jax.Array:
        return jnp.expand_dims(weight, range(1, y.ndim)) * (eta - y)

    def prediction_error(self, y: jax.Array, eta: jax.Array, weight: jax.Array) -> jax.Array:
        return matmul(weight, (y - eta) ** 2).sum()

"""The gamma loss."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jax.typing import ArrayLike

from hdjax._backends import matmul
from hdjax._numerics.arithmetic import compute_divergence
from hdjax.losses._log_link import LogLinkLoss, compute_exponential


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gamma(LogLinkLoss):
    """``mean(y * exp(-eta) + eta)``, for positive ``y``."""

    has_diagonal_hessian = True
    prediction_error_name = "gamma deviance"

    def value(self, y: jax.Array, eta: jax.Array, weight: jax.Array) -> jax.Array:
        return matmul(weight, _compute_ratio(y, eta) + eta)

    def gradient(self, y: jax.Array, eta: jax.Array, weight: jax.Array) -> jax.Array:
        return weight * (1 - _compute_ratio(y, eta))

    def hessian_diagonal(self, y: jax.Array, eta: jax.Array, weight: jax.Array) -> jax.Array:
        return weight * _compute_ratio(y, eta)

    def conjugate(self, y: jax.Array, dual: jax.Array, weight: jax.Array) -> jax.Array:
        ratio = 1 - dual / weight
        return matmul(weight, xlogy(ratio, ratio / y) - ratio)

    def fenchel_gap(
        self, y: jax.Array, eta: jax.Array, weight: jax.Array, dual_scale: jax.Array
    ) -> jax.Array:
        ratio = _compute_ratio(y, eta)
        return matmul(weight, compute_divergence(1 - dual_scale + dual_scale * ratio, ratio))

    def check_target(self, y: jax.Array, weight: jax.Array) -> Mapping[str, ArrayLike]:
        return {'loss="gamma" needs positive y, and y has a value of 0 or less': ~(y <= 0)}


def _compute_ratio(y: jax.Array, eta: jax.Array) -> jax.Array:
    """Return ``y`` over its prediction."""
    return compute_exponential(jnp.log(jnp.where(y > 0, y, 1)) - eta)

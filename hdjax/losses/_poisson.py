"""The Poisson loss."""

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
class Poisson(LogLinkLoss):
    """``mean(exp(eta) - y * eta)``, for counts or other non-negative ``y``."""

    has_diagonal_hessian = True
    convergence_hint = "if unpenalised columns isolate rows where y is 0, penalise them"
    target_requirement = "a positive count"
    prediction_error_name = "Poisson deviance"

    def value(self, y: jax.Array, eta: jax.Array, weight: jax.Array) -> jax.Array:
        return matmul(weight, compute_exponential(eta) - y * eta)

    def gradient(self, y: jax.Array, eta: jax.Array, weight: jax.Array) -> jax.Array:
        return weight * (compute_exponential(eta) - y)

    def hessian_diagonal(self, y: jax.Array, eta: jax.Array, weight: jax.Array) -> jax.Array:
        return weight * compute_exponential(eta)

    def conjugate(self, y: jax.Array, dual: jax.Array, weight: jax.Array) -> jax.Array:
        rate = y + dual / weight
        return matmul(weight, xlogy(rate, rate) - rate)

    def fenchel_gap(
        self, y: jax.Array, eta: jax.Array, weight: jax.Array, dual_scale: jax.Array
    ) -> jax.Array:
        rate = compute_exponential(eta)
        return matmul(weight, compute_divergence((1 - dual_scale) * y + dual_scale * rate, rate))

    def check_target(self, y: jax.Array, weight: jax.Array) -> Mapping[str, ArrayLike]:
        prefix = 'loss="poisson" needs'
        return {
            f"{prefix} non-negative counts, and y has a negative value": ~(y < 0),
            f"{prefix} a positive count, and y is 0 in every row with positive weight": jnp.any(
                (y > 0) & (weight > 0)
            ),
        }

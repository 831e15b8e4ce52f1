"""The dual problem, which the solvers work on: maximise ``logdet W`` over a box around ``S``.

Variables are scaled to unit variance. ``W`` is the covariance and ``K`` the precision.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._numerics.arithmetic import get_epsilon, safe_divide
from hdjax._numerics.indexing import get_at, set_at

type WarmStart = tuple[jax.Array, jax.Array]  # a correlation matrix and its inverse


class Box(NamedTuple):
    """The matrices with a unit diagonal whose other entries are within a radius of ``center``."""

    center: jax.Array  # (p, p) the correlations
    lam: jax.Array  # () or symmetric (p, p), on the scale of S
    scale: jax.Array  # (p,) the inverse standard deviations

    def compute_radius(self) -> jax.Array:
        # No correlation exceeds 1, so this cap only makes an infinite penalty finite.
        radius = jnp.minimum(
            self.lam * (self.scale[:, None] * self.scale), 2 + jnp.abs(self.center)
        )
        return jnp.where(jnp.eye(len(radius), dtype=bool), 0, radius)

    def get_row(self, j: jax.Array, diagonal_radius: float) -> tuple[jax.Array, jax.Array]:
        """Return row ``j`` of the centre and of the radius."""
        lam = get_at(self.lam, j) if self.lam.ndim else self.lam
        center = get_at(self.center, j)
        return center, set_at(lam * (get_at(self.scale, j) * self.scale), j, diagonal_radius)

    def step_toward(self, W: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return ``center + fraction * (W - center)`` and the largest feasible ``fraction <= 1``.

        The point is definite if ``W`` is, ``center`` is semi-definite and ``fraction > 0``.
        """
        distance, radius = jnp.abs(W - self.center), self.compute_radius()
        fraction = jnp.where(distance > radius, safe_divide(radius, distance), 1).min()
        return self.center + fraction * (W - self.center), fraction

    def sparsify(self, W: jax.Array, K: jax.Array) -> jax.Array:
        """Zero the entries of ``K`` that violate complementary slackness with ``W``."""
        return zero_inactive_entries(K, W - self.center, self.compute_radius())


class Iterate(NamedTuple):
    """The input and output of a solver."""

    W: jax.Array  # in the box
    K: jax.Array  # symmetric, and approximately the inverse of W
    gap: jax.Array  # of W and sparsify(W, K); infinite if no bound is known
    n_iter: jax.Array


def is_at_bound(offset: jax.Array, radius: jax.Array) -> jax.Array:
    """Return whether an ``offset`` from the centre reaches ``radius``, up to roundoff."""
    return offset >= radius - 4 * get_epsilon(offset)


def zero_inactive_entries(K: jax.Array, offset: jax.Array, radius: jax.Array) -> jax.Array:
    """Zero the entries of ``K`` where ``offset`` is not at the bound ``sign(K) * radius``."""
    return jnp.where(is_at_bound(jnp.where(K > 0, offset, -offset), radius), K, 0)


def compute_regression_coef(precision_row: jax.Array, j: jax.Array) -> jax.Array:
    """Return the coefficients that predict variable ``j``, from row ``j`` of the precision."""
    return set_at(precision_row * (-1 / get_at(precision_row, j)), j, 0)


def build_rows_from_regression(
    center: jax.Array,
    radius: jax.Array,
    offset: jax.Array,
    coef: jax.Array,
    variance: jax.Array,
    j: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Return row ``j`` of ``W`` and of ``K``. ``W`` is exactly at a bound where ``coef != 0``."""
    clamped = lax.clamp(-radius, offset, radius)
    offset = jnp.where(coef > 0, -radius, jnp.where(coef < 0, radius, clamped))
    return center + offset, set_at(coef * (-1 / variance), j, 1 / variance)

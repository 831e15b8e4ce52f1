"""The non-convex penalties MCP (Zhang, 2010) and SCAD (Fan and Li, 2001)."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from hdjax._core.inputs import Data, as_scalar
from hdjax.penalties._base import BuiltinPenalty, Penalty, split_weight
from hdjax.penalties._splitting import PiecewiseQuadratic, Splitting
from hdjax.prox.internal import check_concavity, shrink_folded_concave


@dataclasses.dataclass(frozen=True)
class _FoldedConcave(BuiltinPenalty):
    """A slope of ``lam`` up to ``knot * lam``, which falls linearly to 0 at ``gamma * lam``.

    ``penalty_weight`` multiplies each column's ``lam``.
    """

    gamma: Data

    knot: ClassVar[int]
    is_convex = False

    def as_splitting(
        self, lam: jax.Array, weight: jax.Array | None, shape: tuple[int, int]
    ) -> Splitting:
        threshold, allowed = (each[:, None] for each in split_weight(lam, weight, shape[0]))
        curvature = jnp.full_like(threshold, -1 / (self.gamma - self.knot))
        smooth = PiecewiseQuadratic(curvature, self.knot * threshold, self.gamma * threshold)
        return Splitting(threshold, allowed, smooth=smooth)

    def prox(self, x: jax.Array, step: jax.Array, lam: jax.Array) -> jax.Array:
        return shrink_folded_concave(x, step, lam, self.gamma, self.knot)

    def check_parameters(self) -> Mapping[str, ArrayLike]:
        return check_concavity(self.gamma, self.knot)

    def convert_arguments(self, X: Data, weight: Data, p: int, dtype: Any) -> tuple[Penalty, Any]:
        _, weight = super().convert_arguments(X, weight, p, dtype)
        return dataclasses.replace(self, gamma=as_scalar("gamma", self.gamma, dtype)), weight


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MCP(_FoldedConcave):
    """The minimax concave penalty: ``lam * |b| - b**2 / (2 * gamma)`` up to ``gamma * lam``.

    It is constant beyond.

    Attributes:
        gamma: Above 1. A large value approaches the Lasso.
    """

    gamma: Data = 3.0

    knot = 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SCAD(_FoldedConcave):
    """Smoothly clipped absolute deviation: ``lam * |b|`` up to ``lam``, and then quadratic.

    It is constant beyond ``gamma * lam``.

    Attributes:
        gamma: Above 2. A large value approaches the Lasso.
    """

    gamma: Data = 3.7

    knot = 1

"""The elastic net's penalty."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from hdjax._core.inputs import Data, as_scalar
from hdjax.penalties._base import BlockPenalty, Penalty
from hdjax.penalties._block_norm import BlockNorm
from hdjax.penalties._l1 import L1
from hdjax.prox.internal import check_l1_ratio

_RIDGE_GRID_RATIO = 1e-3  # as in glmnet; a ridge fit is nearly zero at this l1_ratio's lam_max


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ElasticNet(BlockPenalty):
    """``lam * (l1_ratio * sum(abs(coef)) + (1 - l1_ratio) * sum(coef**2) / 2)``.

    Attributes:
        l1_ratio: From 0, ridge regression, to 1, the Lasso.
        norm: ``L1()`` or a ``Group``, whose weights multiply both terms.
    """

    l1_ratio: Data
    norm: Any = dataclasses.field(default=L1(), kw_only=True)

    def as_block_norm(
        self, lam: jax.Array, weight: jax.Array | None, shape: tuple[int, ...]
    ) -> BlockNorm:
        norm = self.norm.as_block_norm(lam, weight, shape)
        ridge = norm.threshold * (1 - self.l1_ratio)
        return dataclasses.replace(norm, threshold=norm.threshold * self.l1_ratio, ridge=ridge)

    def check_parameters(self) -> Mapping[str, ArrayLike]:
        return check_l1_ratio(self.l1_ratio)

    def check_lam_max(self) -> Mapping[str, ArrayLike]:
        return {"l1_ratio must be positive: no lam makes a ridge fit zero": self.l1_ratio > 0}

    def get_grid_penalty(self) -> Penalty:
        return dataclasses.replace(
            self, l1_ratio=jnp.where(self.l1_ratio == 0, _RIDGE_GRID_RATIO, self.l1_ratio)
        )

    def get_block_layout(self, p: int) -> tuple[int, int]:
        return self.norm.get_block_layout(p)

    def convert_arguments(self, X: Data, weight: Data, p: int, dtype: Any) -> tuple[Penalty, Any]:
        norm, weight = self.norm.convert_arguments(X, weight, p, dtype)
        return ElasticNet(as_scalar("l1_ratio", self.l1_ratio, dtype), norm=norm), weight

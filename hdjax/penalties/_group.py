"""The group Lasso's penalty, for groups of any sizes and in any order."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hdjax._backends import get_backend
from hdjax._core.conversion import as_label_array
from hdjax._core.frames import check_labels, get_row_labels
from hdjax._core.inputs import Data, as_groups, as_optional, check_columns
from hdjax._numerics.arithmetic import safe_divide, safe_sqrt, shrink_blocks
from hdjax._numerics.indexing import take_columns
from hdjax.penalties._base import BlockPenalty, Penalty, split_weight
from hdjax.penalties._block_norm import BlockNorm, MatrixEntries

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Group(BlockPenalty):
    """``lam * sum(sqrt(coef[g].size) * norm(coef[g]) for g in groups)``.

    Attributes:
        groups: One concrete label per column, numbers or text. ``penalty_weight`` has one entry
            per group, in sorted label order.
    """

    groups: Data

    def as_block_norm(
        self, lam: jax.Array, weight: jax.Array | None, shape: tuple[int, ...]
    ) -> BlockNorm:
        return self._number_groups(shape[0]).as_block_norm(lam, weight, shape)

    def convert_arguments(self, X: Data, weight: Data, p: int, dtype: Any) -> tuple[Penalty, Any]:
        check_columns(X=X, groups=self.groups)
        numbered = self._number_groups(p)
        if (labels := get_row_labels(weight)) is not None:
            names = np.unique(as_label_array("groups", self.groups)).tolist()
            check_labels({"the sorted groups": names, "penalty_weight": labels}, weight)
        return numbered, as_optional("penalty_weight", weight, dtype, (numbered.group_count,))

    def _number_groups(self, p: int) -> "_NumberedGroups":
        if self.groups is None:
            raise TypeError("groups must be one label per column, got None")
        labels, group_count = as_groups(self.groups, p)
        return _NumberedGroups(labels, group_count, int(np.bincount(labels).max()))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _NumberedGroups(BlockPenalty):
    """``Group`` with traced labels from 0, so that another partition compiles nothing."""

    labels: jax.Array
    group_count: int = dataclasses.field(metadata=_STATIC)
    max_group_size: int = dataclasses.field(metadata=_STATIC)

    def as_block_norm(
        self, lam: jax.Array, weight: jax.Array | None, shape: tuple[int, ...]
    ) -> BlockNorm:
        labels = jnp.repeat(self.labels, math.prod(shape[1:]))
        threshold, allowed = (
            take_columns(each, labels) for each in split_weight(lam, weight, self.group_count)
        )
        norm = GroupNorm(threshold, allowed, None, labels, mean_size=len(labels) / self.group_count)
        return norm.scale(jnp.sqrt(norm.get_block_sizes()))

    def get_block_layout(self, p: int) -> tuple[int, int]:
        return self.group_count, self.max_group_size


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GroupNorm(BlockNorm):
    """A block is the columns that share a label."""

    labels: jax.Array  # (p,) integers from 0 to at most p - 1
    mean_size: float = dataclasses.field(default=1, kw_only=True, metadata=_STATIC)

    def sum_by_block(self, values: jax.Array) -> jax.Array:
        return take_columns(self._sum_by_label(values), self.labels)

    def hessian(self, coef: jax.Array) -> MatrixEntries:
        curvature = safe_divide(self.threshold, self.get_norms(coef))
        directions = self.get_directions(coef)

        def get_entries(rows: jax.Array, columns: jax.Array | None) -> jax.Array:
            fields = jnp.arange(len(coef), dtype=rows.dtype), self.labels, directions
            i, row_label, u = (take_columns(field, rows)[:, None] for field in fields)
            j, column_label, v = (take_columns(field, columns) for field in fields)
            projector = (i == j).astype(coef.dtype) - jnp.where(row_label == column_label, u * v, 0)
            return take_columns(curvature, rows)[:, None] * projector

        return get_entries

    def get_block_labels(self) -> jax.Array:
        return self.labels

    @property
    def support_per_row(self) -> float:
        return min(1 + 0.3 * self.mean_size, 2.5)

    def get_norms(self, values: jax.Array) -> jax.Array:
        return take_columns(safe_sqrt(self._sum_by_label(values * values)), self.labels)

    def restrict(self, indices: jax.Array, size: jax.Array) -> BlockNorm:
        """Relabel each group by one of its positions, and allow it only if it is complete."""
        p, positions = len(self.labels), jnp.arange(len(indices), dtype=self.labels.dtype)
        labels = jnp.where(indices < p, take_columns(self.labels, indices), p)
        labels = take_columns(get_backend().scatter_to_dense(positions, labels, p + 1), labels)
        part = super().restrict(indices, size)
        part = _RestrictedGroupNorm(part.threshold, part.allowed, part.ridge, labels, size)
        full_sizes = take_columns(self.get_block_sizes(), indices)
        return part.constrain(part.get_block_sizes() == full_sizes)

    def _sum_by_label(self, values: jax.Array) -> jax.Array:
        return get_backend().segment_sum(values, self.labels)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _RestrictedGroupNorm(GroupNorm):
    """Each label is the position of one of its group's columns."""

    size: jax.Array

    def shrink(self, values: jax.Array, amount: jax.Array) -> jax.Array:
        # The factors can then be computed before the gather, which vectorises.
        norms = safe_sqrt(self._sum_by_label(values * values))
        factor = take_columns(shrink_blocks(jnp.ones_like(values), amount, norms), self.labels)
        return jnp.where(factor > 0, values * factor, 0)

    def _sum_by_label(self, values: jax.Array) -> jax.Array:
        return get_backend().segment_sum(values, self.labels, self.size)

"""The protocol of a penalty."""

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from hdjax._core.inputs import Data, as_optional, check_columns
from hdjax._core.parameters import as_float_parameters
from hdjax.penalties._block_norm import BlockNorm
from hdjax.penalties._block_splitting import BlockSplitting
from hdjax.penalties._splitting import Box, PiecewiseQuadratic, Splitting


class Penalty(abc.ABC):
    """A function of ``coef``, of shape ``(p,)`` or ``(p, k)``, and of the strength ``lam``.

    A subclass is a dataclass registered with ``jax.tree_util.register_dataclass``, whose fields
    are differentiable parameters. It needs ``value`` and ``prox``. It need not be convex,
    separable or linear in ``lam``.

    Attributes:
        is_convex: Set it to False, and a fit follows a path of penalties down from ``lam_max``.
        is_block_norm: Whether ``as_block_norm`` is defined. Only built-in penalties set it.
        has_splitting: Whether ``as_splitting`` is defined. Only built-in penalties set it.
    """

    is_convex: ClassVar[bool] = True
    is_block_norm: ClassVar[bool] = False
    has_splitting: ClassVar[bool] = False

    @abc.abstractmethod
    def value(self, coef: jax.Array, lam: jax.Array) -> jax.Array:
        """Return the penalty, a scalar."""

    @abc.abstractmethod
    def prox(self, x: jax.Array, step: jax.Array, lam: jax.Array) -> jax.Array:
        """Return the ``z`` that minimises ``sum((z - x)**2) / 2 + step * value(z, lam)``.

        ``step`` is a positive scalar of any size.
        """

    def check_parameters(self) -> Mapping[str, ArrayLike]:
        """Return ``{error message: condition}`` for the values of the fields."""
        return {}

    def check_lam_max(self) -> Mapping[str, ArrayLike]:
        """Return ``{error message: condition}`` for a finite ``lam`` to make the fit zero."""
        return {}

    def check_bounds(self, box: Box) -> Mapping[str, ArrayLike]:
        """Return ``{error message: condition}`` for bounds, or raise if it supports none."""
        raise ValueError(f"{type(self).__name__} does not support lower_bound or upper_bound")

    def get_grid_penalty(self) -> "Penalty":
        """Return the penalty whose ``lam_max`` starts the default grid."""
        return self

    def get_block_layout(self, p: int) -> tuple[int, int]:
        """Return the number of blocks that coordinate descent updates, and their largest size."""
        return p, 1

    def as_block_norm(
        self, lam: jax.Array, weight: jax.Array | None, shape: tuple[int, ...]
    ) -> BlockNorm:
        """Return the penalty on ``coef.ravel()``. Solvers call it only if ``is_block_norm``."""
        raise NotImplementedError(f"{type(self).__name__} is not a sum of norms of blocks")

    def as_splitting(
        self, lam: jax.Array, weight: jax.Array | None, shape: tuple[int, int]
    ) -> Splitting:
        """Return the penalty on ``coef (p, k)``. Solvers call it only if ``has_splitting``."""
        raise NotImplementedError(f"{type(self).__name__} is not a norm plus a smooth term")

    def convert_arguments(self, X: Data, weight: Data, p: int, dtype: Any) -> tuple["Penalty", Any]:
        """Return the penalty and ``penalty_weight`` as arrays, checked against the user's ``X``."""
        require_no_weight(self, weight)
        return as_float_parameters("penalty", self, dtype), None


class BuiltinPenalty(Penalty):
    """A penalty that is defined by ``as_splitting``. It accepts bounds and ``penalty_weight``."""

    has_splitting = True

    def __init_subclass__(cls) -> None:
        if {"value", "prox"} & vars(cls).keys() and not cls.__module__.startswith("hdjax."):
            raise TypeError(
                f"{cls.__name__} overrides value or prox, which solvers would ignore in a subclass "
                "of a built-in penalty; subclass hdjax.penalties.Penalty instead"
            )

    @abc.abstractmethod
    def as_splitting(
        self, lam: jax.Array, weight: jax.Array | None, shape: tuple[int, int]
    ) -> Splitting: ...

    def value(self, coef: jax.Array, lam: jax.Array) -> jax.Array:
        matrix, splitting = self._bind_matrix(coef, lam)
        return splitting.value(matrix)

    def prox(self, x: jax.Array, step: jax.Array, lam: jax.Array) -> jax.Array:
        matrix, splitting = self._bind_matrix(x, lam)
        shrunk = splitting.prox(matrix, jnp.full((len(x), 1), step, x.dtype))
        return (shrunk / (1 + step * splitting.ridge)).reshape(x.shape)

    def check_bounds(self, box: Box) -> Mapping[str, ArrayLike]:
        return {}

    def convert_arguments(self, X: Data, weight: Data, p: int, dtype: Any) -> tuple[Penalty, Any]:
        check_columns(X=X, penalty_weight=weight)
        return self, as_optional("penalty_weight", weight, dtype, (p,))

    def _bind_matrix(self, coef: jax.Array, lam: jax.Array) -> tuple[jax.Array, Splitting]:
        shape = len(coef), math.prod(coef.shape[1:])
        return coef.reshape(shape), self.as_splitting(jnp.asarray(lam, coef.dtype), None, shape)


class BlockPenalty(BuiltinPenalty):
    """A penalty that is defined by ``as_block_norm``."""

    is_block_norm = True

    @abc.abstractmethod
    def as_block_norm(
        self, lam: jax.Array, weight: jax.Array | None, shape: tuple[int, ...]
    ) -> BlockNorm: ...

    def as_splitting(
        self, lam: jax.Array, weight: jax.Array | None, shape: tuple[int, int]
    ) -> Splitting:
        norm = self.as_block_norm(lam, weight, shape)
        rows = jax.tree.map(lambda field: field.reshape(shape)[:, :1], norm)
        splitting, labels = Splitting(rows.threshold, rows.allowed), rows.get_block_labels()
        if labels is not None:
            splitting = BlockSplitting(rows.threshold, rows.allowed, labels[:, 0], None)
        if rows.ridge is None:
            return splitting
        limits = jnp.zeros_like(rows.ridge), jnp.full_like(rows.ridge, jnp.inf)
        return dataclasses.replace(splitting, smooth=PiecewiseQuadratic(rows.ridge, *limits))


def require_no_weight(penalty: Penalty, weight: Data) -> None:
    """Raise an error if ``penalty_weight`` was passed."""
    if weight is not None:
        raise ValueError(f"{type(penalty).__name__} does not support penalty_weight")


def split_weight(
    lam: jax.Array, weight: jax.Array | None, block_count: int
) -> tuple[jax.Array, jax.Array]:
    """Return each block's finite threshold, and the mask of blocks whose weight is finite."""
    weight = jnp.ones(block_count, lam.dtype) if weight is None else weight
    allowed = weight < jnp.inf
    return lam * jnp.where(allowed, weight, 0), allowed

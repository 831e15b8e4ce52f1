"""How well a selection of variables, hypotheses or edges matches the true one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._core.failure import mask_invalid_result
from hdjax._core.inputs import Data, as_array, check_shape, get_float_dtype
from hdjax._core.results import with_summary_repr
from hdjax.metrics._inputs import (
    MetricInput,
    are_both_valid,
    as_input_pair,
    cast_inputs,
    count_true,
    get_coef_ndim,
    get_field,
)


@with_summary_repr
class Recovery(NamedTuple):
    """Scores of a selection. All are floats, so that a failed fit can be NaN in each.

    Attributes:
        fdp: The fraction of the selection that is false; 0 if it is empty. Its mean is the FDR.
        power: The fraction of the true set that is selected; 0 if that is empty.
        exact: 1 if the two sets are equal, or 0.
        any_false: 1 if anything false is selected, or 0. Its mean is the family-wise error rate.
        n_selected: The size of the selection.
    """

    fdp: jax.Array
    power: jax.Array
    exact: jax.Array
    any_false: jax.Array
    n_selected: jax.Array


def support_recovery(fit: Data, truth: Data) -> Recovery:
    """Compare the non-zero entries of a ``reject``, ``mask``, ``coef`` or array with the true ones.

    A fit with ``coef (p, k)`` is compared entry by entry with a truth of that shape, and by its
    non-zero rows with a truth of shape ``(p,)``.

    Example:
        >>> scores = hdjax.metrics.support_recovery([0.5, 0.1, 0.0, 0.0], [1.0, 0.0, 0.0, 0.0])
        >>> float(scores.fdp), float(scores.power), float(scores.exact)
        (0.5, 1.0, 0.0)
    """
    names, ndim = ("reject", "non_null", "mask", "coef"), get_coef_ndim(fit)
    if ndim == 2 and as_array("truth", get_field("truth", truth, names)).ndim == 1:
        fit, ndim = fit._replace(coef=jnp.abs(fit.coef).max(-1)), 1
    estimate, target = as_input_pair(fit, truth, names)
    check_shape("truth", target.value, ("p", "k")[:ndim])
    return _compute_support_recovery(*cast_inputs(estimate, target))


def edge_recovery(fit: Data, truth: Data) -> Recovery:
    """Compare the edges of an ``adjacency``, ``precision`` or square matrix with the true ones.

    The diagonal is ignored, and a pair is one edge if either of its entries is non-zero.

    Example:
        >>> scores = hdjax.metrics.edge_recovery(jnp.ones((3, 3)), jnp.eye(3, k=1))
        >>> float(scores.n_selected), float(scores.power)
        (3.0, 1.0)
    """
    estimate, target = as_input_pair(fit, truth, ("adjacency", "precision"))
    shape = target.value.shape
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"truth must have shape (p, p), got {shape}; use jax.vmap for many")
    return _compute_edge_recovery(*cast_inputs(estimate, target))


@jax.jit
def _compute_support_recovery(estimate: MetricInput, truth: MetricInput) -> Recovery:
    return _score_selection(estimate.value != 0, truth.value != 0, are_both_valid(estimate, truth))


@jax.jit
def _compute_edge_recovery(estimate: MetricInput, truth: MetricInput) -> Recovery:
    def get_edge_mask(matrix: jax.Array) -> jax.Array:
        is_nonzero = lax.optimization_barrier(matrix != 0)  # bytes are cheaper to transpose
        return jnp.triu(is_nonzero | is_nonzero.mT, 1)

    return _score_selection(
        get_edge_mask(estimate.value), get_edge_mask(truth.value), are_both_valid(estimate, truth)
    )


def _score_selection(selected: jax.Array, true_mask: jax.Array, ok: jax.Array) -> Recovery:
    n_selected, n_true, n_true_positive = count_true(
        true_mask.ndim, selected, true_mask, selected & true_mask
    )
    n_false_positive, dtype = n_selected - n_true_positive, get_float_dtype()
    scores = Recovery(
        n_false_positive.astype(dtype) / jnp.maximum(n_selected, 1),
        n_true_positive.astype(dtype) / jnp.maximum(n_true, 1),
        ((n_false_positive == 0) & (n_true_positive == n_true)).astype(dtype),
        (n_false_positive > 0).astype(dtype),
        n_selected.astype(dtype),
    )
    return mask_invalid_result(ok, scores)

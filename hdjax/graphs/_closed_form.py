"""Graph estimators in closed form: the thresholded inverse and the maximum-likelihood tree."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import per_problem
from hdjax._core.failure import (
    Checks,
    build_checks,
    check_result,
    mask_invalid_result,
    require_non_negative,
)
from hdjax._core.feature_names import track_columns
from hdjax._core.inputs import Data, as_scalar
from hdjax._core.matrices import (
    as_square,
    build_off_diagonal_mask,
    check_covariance,
    find_edges,
    replace_invalid_matrix,
    scale_to_unit_diagonal,
)
from hdjax._numerics.arithmetic import get_epsilon
from hdjax.graphs._gaussian import invert_with_checks
from hdjax.graphs._results import GraphResult


@track_columns
def thresholded_mle(S: Data, threshold: Data) -> GraphResult:
    """Invert ``S (p, p)``, and keep the edges whose partial correlation reaches ``threshold``.

    It needs ``n > p``, and is unstable unless ``n`` is much larger. The thresholded precision need
    not be definite. The estimator is discontinuous: the gradient of a simulated risk omits jumps.

    Example:
        >>> S = [[1.0, 0.5, 0.25], [0.5, 1.0, 0.5], [0.25, 0.5, 1.0]]
        >>> hdjax.thresholded_mle(S, 0.1).adjacency[0].tolist()
        [False, True, False]
    """
    S = as_square("S", S)
    return check_result(*_threshold_inverse(S, as_scalar("threshold", threshold, S.dtype)))


@track_columns
def chow_liu(S: Data) -> GraphResult:
    """The maximum-likelihood Gaussian tree, with its precision.

    It is the spanning tree of the largest absolute correlations of ``S (p, p)``, and always has
    ``p - 1`` edges. The estimator is discontinuous: the gradient of a simulated risk omits jumps.

    Example:
        >>> S = [[1.0, 0.5, 0.3], [0.5, 1.0, 0.5], [0.3, 0.5, 1.0]]
        >>> hdjax.chow_liu(S).adjacency[0].tolist()
        [False, True, False]
    """
    return check_result(*_fit_chow_liu(as_square("S", S)))


@jax.jit
def _threshold_inverse(S: jax.Array, threshold: jax.Array) -> tuple[GraphResult, Checks]:
    hint = "; that requires more rows than variables, which graphical_lasso does not"
    K, checks = invert_with_checks("S", S, hint)
    checks &= build_checks(require_non_negative(threshold=threshold))
    is_off_diagonal = build_off_diagonal_mask(len(S))
    K = jnp.where(is_off_diagonal & (jnp.abs(scale_to_unit_diagonal(K)[0]) < threshold), 0, K)
    return mask_invalid_result(checks.ok, GraphResult(K, find_edges(K))), checks


@jax.jit
def _fit_chow_liu(S: jax.Array) -> tuple[GraphResult, Checks]:
    checks = check_covariance("S", S)
    correlation, scale = scale_to_unit_diagonal(replace_invalid_matrix(checks.ok, S))
    max_correlation = 1 - 4 * get_epsilon(correlation)
    is_distinct = ~build_off_diagonal_mask(len(S)) | (jnp.abs(correlation) < max_correlation)
    checks &= build_checks(
        {"S must have no correlation of magnitude 1 or more; drop duplicates": is_distinct}
    )
    tree = per_problem(_find_maximum_spanning_tree)(jnp.abs(correlation))
    r = jnp.where(tree & checks.ok, correlation, 0)
    edge_precision = r / ((1 - r) * (1 + r))
    K = (jnp.diag(1 + (r * edge_precision).sum(1)) - edge_precision) * (scale[:, None] * scale)
    return mask_invalid_result(checks.ok, GraphResult(K, tree)), checks


class _PrimState(NamedTuple):
    last_added: jax.Array
    is_outside: jax.Array
    parent: jax.Array  # each node's neighbour in the tree with the largest weight
    weight: jax.Array  # of the edge to parent


def _find_maximum_spanning_tree(weight: jax.Array) -> jax.Array:
    """Return the adjacency of the maximum spanning tree, by Prim's algorithm."""
    nodes = jnp.arange(len(weight))

    def add_node(_: jax.Array, tree: _PrimState) -> _PrimState:
        is_outside = tree.is_outside & (nodes != tree.last_added)
        is_improved = is_outside & (weight[tree.last_added] > tree.weight)
        best_weight = jnp.where(is_improved, weight[tree.last_added], tree.weight)
        parent = jnp.where(is_improved, tree.last_added, tree.parent)
        return _PrimState(
            jnp.where(is_outside, best_weight, -1).argmax(), is_outside, parent, best_weight
        )

    initial = _PrimState(nodes[0], nodes >= 0, nodes, jnp.full_like(weight[0], -1))
    is_child = lax.fori_loop(1, len(weight), add_node, initial).parent[:, None] == nodes
    return (is_child | is_child.T) & build_off_diagonal_mask(len(weight))

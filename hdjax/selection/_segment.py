"""The best piecewise-constant fit with each number of segments."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import per_problem
from hdjax._core.diagnosis import name_invalid_columns
from hdjax._core.failure import (
    Checks,
    build_checks,
    check_result,
    mask_invalid_result,
    replace_invalid_inputs,
)
from hdjax._core.inputs import Data, as_array, as_float, as_static_int
from hdjax._core.results import with_summary_repr
from hdjax.selection._breaks import Segments, find_optimal_segments
from hdjax.selection._criteria import Complexity, Criterion, ScoreRule, as_score_rule

MAX_OPERATION_COUNT = 10**12


@with_summary_repr
class Segmentation(NamedTuple):
    """Piecewise-constant fits. Row ``k - 1`` has ``k`` segments.

    Attributes:
        rss: Residual sums of squares, shape ``(max_segments,)``.
        starts: True at the first point of each segment, shape ``(max_segments, n)``.
        fitted: Shape ``(max_segments, n)``, or ``(max_segments, n, 1)`` if ``y`` was a column.
        scores: The criterion, shape ``(max_segments,)``.
        n_segments: The number with the least score; 0 for invalid input under a transform.
    """

    rss: jax.Array
    starts: jax.Array
    fitted: jax.Array
    scores: jax.Array
    n_segments: jax.Array


@name_invalid_columns
def segment(
    y: Data, max_segments: int, *, criterion: Criterion | None = None, sigma: Data = None
) -> Segmentation:
    """The least-squares piecewise-constant fit for each number of segments, and the best number.

    The fits are exact, and a segment may have one point. Memory is of order ``n * max_segments``
    and time of order ``n**2 * max_segments``; above ``1e12`` it raises ``ValueError``.
    Differentiable at fixed breaks; these jump, and the gradient of a simulated risk misses the
    jumps.

    Args:
        y: The series, shape ``(n,)`` or ``(n, 1)``.
        max_segments: From 1 to ``n``. Static.
        criterion: From ``hdjax.selection``; by default ``penalised()``. Its items are the
            ``n - 1`` possible breaks.
        sigma: The noise's standard deviation, if it is known.

    Example:
        >>> fits = hdjax.segment([1.0, 1.2, 0.8, 5.0, 5.2, 4.8], 3, sigma=0.2)
        >>> int(fits.n_segments), fits.starts[1].tolist()
        (2, [True, False, False, True, False, False])
    """
    y = as_array("y", y)
    y = as_float("y", y, shape=("n", 1) if y.shape[1:] == (1,) else ("n",))
    max_segments, n = as_static_int("max_segments", max_segments), len(y)
    if max_segments > n:
        raise ValueError(f"max_segments must be at most the {n} points of y, got {max_segments}")
    if n**2 * max_segments > MAX_OPERATION_COUNT:
        raise ValueError(
            f"n**2 * max_segments is {n**2 * max_segments:.3g}, and its limit is "
            f"{MAX_OPERATION_COUNT:.0e}; lower max_segments, or split or average the series"
        )
    return check_result(
        *_fit_segmentations(max_segments, y, as_score_rule(criterion, sigma, y.dtype))
    )


@partial(jax.jit, static_argnums=0)
def _fit_segmentations(
    max_segments: int, y: jax.Array, rule: ScoreRule
) -> tuple[Segmentation, Checks]:
    n, series = len(y), y.reshape(-1)
    message = f"y contains NaN or infinity, or values whose squares overflow {y.dtype}"
    checks = build_checks({message: jnp.isfinite(4 * ((series - series[0]) ** 2).sum())})
    series = replace_invalid_inputs(checks.ok, series)
    segments = per_problem(partial(find_optimal_segments, max_segments))(series)
    fitted, rss = jax.vmap(_fit_segment_means, (None, 1))(series, segments)
    scores, rule_checks = rule.compute_scores(
        rss, Complexity.from_max_size(max_segments - 1, True, n, n - 1)
    )
    checks &= rule_checks
    n_segments = jnp.where(checks.ok, scores.argmin() + 1, 0)
    starts, fitted = jnp.arange(n) == segments.start.T, fitted.reshape(-1, *y.shape)
    return mask_invalid_result(
        checks.ok, Segmentation(rss, starts, fitted, scores, n_segments)
    ), checks


def _fit_segment_means(y: jax.Array, segments: Segments) -> tuple[jax.Array, jax.Array]:
    """Return the segment means and the RSS of one segmentation."""
    # Deviations from a segment's own first point do not cancel if the series has a large mean.
    origin = lax.stop_gradient(y)[segments.start]
    deviation = y - origin
    mean = jax.ops.segment_sum(deviation, segments.start, len(y))[segments.start] / segments.length
    return origin + mean, ((deviation - mean) ** 2).sum()

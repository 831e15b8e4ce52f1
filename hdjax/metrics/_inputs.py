"""Extraction of an estimate from a result, and the test of whether it is valid."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hdjax._core.inputs import (
    Data,
    as_array,
    cast_float,
    check_aligned,
    check_columns,
    get_float_dtype,
)
from hdjax._numerics.arithmetic import reduce_together


class MetricInput(NamedTuple):
    """An array with the diagnostics of the result that it came from."""

    value: Any
    converged: Any = None
    float_fields: tuple[Any, ...] = ()  # of the result; all NaN if its input was invalid


def get_fields(source: Any) -> dict[str, Any]:
    """Return the fields of a result, or an empty dict for an array."""
    return source._asdict() if isinstance(source, tuple) and hasattr(source, "_asdict") else {}


def get_field(name: str, source: Data, candidates: Sequence[str]) -> Any:
    """Return the first of ``candidates`` that a result has, or ``source`` if it is no result."""
    if not (fields := get_fields(source)):
        return source
    for candidate in candidates:
        if candidate in fields:
            return fields[candidate]
    raise TypeError(
        f"{name} must be an array or have a field {' or '.join(candidates)}; "
        f"{type(source).__name__} has {', '.join(fields)}"
    )


def get_coef_ndim(source: Any) -> int:
    """Return 2 for a result, stacked or not, whose ``coef`` has shape ``(p, k)``, and else 1."""
    fields = get_fields(source)
    is_glm = fields.keys() >= {"coef", "converged", "loss"}
    return jnp.ndim(fields["coef"]) - jnp.ndim(fields["converged"]) if is_glm else 1


def as_metric_input(name: str, source: Data, value: Data) -> MetricInput:
    """Convert ``value``, and attach the diagnostics of ``source``."""
    fields = get_fields(source)
    leaves = [leaf for leaf in jax.tree.leaves(fields) if hasattr(leaf, "dtype")]
    float_fields = tuple(leaf for leaf in leaves if leaf.dtype.kind == "f")
    return MetricInput(as_array(name, value), fields.get("converged"), float_fields)


def cast_inputs(*inputs: MetricInput) -> list[MetricInput]:
    """Cast float values on the host, which avoids XLA's slow copy of a large NumPy array."""
    return [
        entry._replace(value=cast_float(entry.value, get_float_dtype(entry.value)))
        if entry.value.dtype.kind == "f"
        else entry
        for entry in inputs
    ]


def center_on_truth(*inputs: MetricInput) -> Sequence[MetricInput]:
    """Subtract the last of host float64 ``inputs`` from each, so float32 keeps the errors."""
    are_wide = all(type(x.value) is np.ndarray and x.value.dtype == np.float64 for x in inputs)
    if not are_wide or get_float_dtype() == np.float64:
        return inputs
    origin = np.where(np.isfinite(inputs[-1].value), inputs[-1].value, 0)
    return [entry._replace(value=entry.value - origin) for entry in inputs]


def as_input_pair(
    fit: Data, truth: Data, candidates: Sequence[str]
) -> tuple[MetricInput, MetricInput]:
    """Convert ``fit`` and ``truth``. The shape of ``fit`` must end with that of ``truth``."""
    check_aligned(fit=fit, truth=truth)
    check_columns(fit=fit, truth=truth)
    estimate = as_metric_input("fit", fit, get_field("fit", fit, candidates))
    target = as_metric_input("truth", truth, get_field("truth", truth, candidates))
    check_trailing_shape(estimate, target.value.shape)
    if get_coef_ndim(fit) == 2 and target.value.ndim == 1:
        raise ValueError(f"fit has coef (p, k), and so must truth; got {target.value.shape}")
    if isinstance(fit, jax.Array) and fit.dtype.kind == "i" and target.value.ndim == 1:
        estimate = estimate._replace(converged=~is_failure_marker(fit, target.value))
    return estimate, target


def is_failure_marker(labels: Any, other: Any) -> Any:
    """Return whether ``labels`` mark a failed fit: all -1, or all 0 if ``other`` are signs."""
    are_signs = ((other == 1) | (other == -1)).all() & (other == -1).any()
    return (labels == -1).all(-1) | ((labels == 0).all(-1) & are_signs)


def check_trailing_shape(estimate: MetricInput, shape: tuple[int, ...]) -> None:
    """Raise ValueError unless ``estimate`` is a batch of arrays of ``shape``."""
    batch_ndim = estimate.value.ndim - len(shape)
    if batch_ndim < 0 or estimate.value.shape[batch_ndim:] != shape:
        raise ValueError(
            f"fit has shape {estimate.value.shape}, which must end with the truth's, {shape}; "
            "use jax.vmap for many truths"
        )
    if estimate.converged is not None and jnp.ndim(estimate.converged) > batch_ndim:
        raise ValueError("fit and truth are both stacked; use jax.vmap to pair them")


def is_valid(metric_input: MetricInput, ndim: int) -> jax.Array:
    """Return whether each array of ``ndim`` axes in the batch can be scored."""
    batch_shape = metric_input.value.shape[: metric_input.value.ndim - ndim]

    def flatten_members(array: jax.Array) -> jax.Array:
        """Flatten each member's entries into one axis. A field may lack trailing batch axes."""
        shared_ndim = 0
        while shared_ndim < len(batch_shape) and array.shape[shared_ndim : shared_ndim + 1] == (
            batch_shape[shared_ndim],
        ):
            shared_ndim += 1
        member_size = math.prod(array.shape[shared_ndim:])
        return array.reshape(
            *batch_shape[:shared_ndim], *(1,) * (len(batch_shape) - shared_ndim), member_size
        )

    ok = jnp.ones(batch_shape, bool)
    if jnp.issubdtype(metric_input.value.dtype, jnp.floating):
        # XLA would take seconds to fold the count of a large constant.
        value = lax.optimization_barrier(lax.stop_gradient(metric_input.value))
        ok = count_true(ndim, jnp.isnan(value))[0] == 0
    if metric_input.converged is not None:
        ok &= flatten_members(metric_input.converged).all(-1)
    elif metric_input.float_fields:
        # A field is masked as a whole, so testing one entry avoids a pass over a design.
        is_masked = (
            jnp.isnan(flatten_members(leaf)[..., :1]).all(-1) for leaf in metric_input.float_fields
        )
        ok &= ~reduce(jnp.logical_and, is_masked)
    return ok


def count_true(ndim: int, *masks: jax.Array) -> tuple[jax.Array, ...]:
    """Count the true entries in the last ``ndim`` axes of broadcast ``masks``, in one pass."""
    broadcast = jnp.broadcast_arrays(*masks)
    batch_shape = broadcast[0].shape[: broadcast[0].ndim - ndim]
    shape = math.prod(batch_shape), math.prod(broadcast[0].shape[len(batch_shape) :])
    counts = jax.vmap(reduce_together)([mask.reshape(shape) for mask in broadcast])
    return tuple(count.reshape(batch_shape) for count in counts)


def are_both_valid(estimate: MetricInput, truth: MetricInput) -> jax.Array:
    return is_valid(estimate, truth.value.ndim) & is_valid(truth, truth.value.ndim)


def get_trailing_axes(array: jax.Array) -> tuple[int, ...]:
    return tuple(range(-array.ndim, 0))

"""Closed-form expressions with their arguments converted and checked."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from hdjax._core.failure import (
    Checks,
    build_checks,
    check_result,
    mask_invalid_result,
    replace_invalid_inputs,
)
from hdjax._core.inputs import Data, as_array, as_float, get_float_dtype


class Domain(NamedTuple):
    """An interval that an argument must lie in."""

    description: str  # completes "x must be"
    low: float = -math.inf
    high: float = math.inf
    includes_low: bool = False
    includes_high: bool = False

    def contains(self, x: jax.Array) -> jax.Array:
        is_above_low = x >= self.low if self.includes_low else x > self.low
        return is_above_low & (x <= self.high if self.includes_high else x < self.high)

    @property
    def interior_point(self) -> float:
        """A value in the interval, to substitute for an invalid input."""
        return (self.low + self.high) / 2 if self.high < math.inf else max(self.low, 0) + 1


FINITE = Domain("finite")
NON_NEGATIVE = Domain("finite and non-negative", 0, includes_low=True)
POSITIVE = Domain("finite and positive", 0)
AT_LEAST_ONE = Domain("finite and at least 1", 1, includes_low=True)
PROBABILITY = Domain("above 0 and below 1", 0, 1)


def evaluate_formula(
    formula: Callable[..., jax.Array], **arguments: tuple[Data, Domain]
) -> jax.Array:
    """Return ``formula(**values)`` for ``name=(value, domain)`` pairs.

    ``formula`` must be a module-level function, and the values must broadcast together. A value
    outside its domain raises ``ValueError``, or under a transform gives NaN with zero derivative.
    """
    arrays = {name: as_array(name, value) for name, (value, _) in arguments.items()}
    dtype = get_float_dtype(*arrays.values())
    try:
        np.broadcast_shapes(*(array.shape for array in arrays.values()))
    except ValueError:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise ValueError(f"the shapes must broadcast together, got {shapes}") from None
    domains = tuple((name, domain) for name, (_, domain) in arguments.items())
    values = {name: as_float(name, array, dtype) for name, array in arrays.items()}
    return check_result(*_evaluate_checked(formula, domains, values))


@partial(jax.jit, static_argnums=(0, 1))
def _evaluate_checked(
    formula: Callable[..., jax.Array],
    domains: tuple[tuple[str, Domain], ...],
    values: dict[str, jax.Array],
) -> tuple[jax.Array, Checks]:
    checks = build_checks(
        {
            f"{name} must be {domain.description}": domain.contains(values[name])
            for name, domain in domains
        }
    )
    valid_values = {
        name: replace_invalid_inputs(checks.ok, values[name], domain.interior_point)
        for name, domain in domains
    }
    return mask_invalid_result(checks.ok, formula(**valid_values)), checks

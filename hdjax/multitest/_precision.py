"""Concrete p-values and data that float32 cannot hold, which are processed in float64.

Such p-values are returned as NumPy arrays: outside 64-bit mode, a JAX array of float64 falls to
float32 when it is used or pickled.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
import numpy as np

from hdjax._core.diagnosis import ColumnError
from hdjax._core.failure import is_traced

# Below it, a threshold alpha / m or an adjusted value 2 p / k can underflow in float32.
MIN_FLOAT32_VALUE = 1e-30
_LOG_FLOAT32_TINY = math.log(np.finfo(np.float32).tiny)


def has_tiny_value(array: Any, limit: float = MIN_FLOAT32_VALUE) -> bool:
    """Return whether concrete ``array`` has a value in ``(0, limit)``. JAX's float32 is skipped."""
    if isinstance(array, jax.Array) and (array.dtype != np.float64 or is_traced(array)):
        return False
    values = np.asarray(array)
    if values.size == 0 or values.item(values.argmin()) >= limit:  # argmin is the cheapest pass
        return False
    return bool(np.count_nonzero((values < limit) & (values > 0)))


def restore_tiny_pvalues[Result](result: Result) -> Result:
    """Recompute concrete float32 ``pvalues`` that underflowed, from ``log_pvalues`` in float64."""
    tests: Any = result
    if is_traced(tests) or tests.pvalues.dtype != np.float32:
        return result
    log_pvalues = np.asarray(tests.log_pvalues)
    has_underflow = log_pvalues < _LOG_FLOAT32_TINY
    if not has_underflow.any():
        return result
    pvalues = np.array(tests.pvalues, np.float64)
    pvalues[has_underflow] = np.exp(log_pvalues[has_underflow], dtype=np.float64)
    return tests._replace(pvalues=pvalues)


def call_in_precision_of[Result](function: Callable[..., Result], p: Any, *args: Any) -> Result:
    """Return ``function(p, *args)``, without the cast to float32 that JAX may apply to ``p``."""
    if p.dtype == jax.dtypes.canonicalize_dtype(p.dtype) or is_traced(args):
        return function(p, *args)
    with _use_float64():
        return jax.device_get(function(p, *args))


def run_with_precise_data[Result](
    run: Callable[[], Result], inputs: Any, *, needs_float64: bool = False
) -> Result:
    """Return ``run()``, which converts ``inputs``: from float64 if float32 would destroy them."""
    if is_traced(inputs):
        return run()
    if not needs_float64:
        with suppress(ColumnError):  # a missing value raises again in float64
            return run()
    with _use_float64():
        return jax.tree.map(lambda x: x.astype(np.float32) if x.dtype.kind == "f" else x, run())


@contextmanager
def _use_float64() -> Iterator[None]:
    """Evaluate concrete arrays in 64-bit mode, outside a caller's jit, which cannot lower it."""
    with jax.core.eval_context(), jax.enable_x64(True):
        yield

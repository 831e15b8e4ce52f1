"""Validation and conversion of results, data and names for plotting."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from hdjax._core.diagnosis import explain_error
from hdjax._core.failure import InvalidValueError, is_traced
from hdjax._core.frames import get_column_labels
from hdjax._core.inputs import Data, as_array, check_shape


def as_single_result(name: str, result: Any, source: str, **ndims: int) -> Any:
    """Return ``result`` as NumPy arrays. ``ndims`` maps each required field to its ``ndim``."""
    if is_traced(result):
        raise TypeError(f"{name} is traced; return it from jit, vmap or grad, and then plot it")
    if not isinstance(result, tuple) or not all(
        hasattr(result, field) and np.ndim(getattr(result, field)) >= ndim
        for field, ndim in ndims.items()
    ):
        raise TypeError(f"{name} must come from {source}, got {type(result).__name__}")
    if any(np.ndim(getattr(result, field)) > ndim for field, ndim in ndims.items()):
        hint = f"take one with jax.tree.map(lambda field: field[0], {name})"
        raise ValueError(f"{name} is a stack of results; {hint}")
    result = jax.tree.map(np.asarray, result)
    if any(leaf.size and np.isnan(leaf).all() for leaf in jax.tree.leaves(result)):
        hint = "fit it again outside jit or vmap to see the cause"
        raise ValueError(f"{name} is NaN, which means that its inputs were invalid; {hint}")
    return result


def as_values(name: str, value: Data, shape: tuple[Any, ...]) -> np.ndarray:
    """Convert ``value`` to a finite float64 array. One column is accepted for a vector."""
    array = np.asarray(as_array(name, value), float)
    if len(shape) == 1 and array.shape[1:] == (1,):
        array = array[:, 0]
    check_shape(name, array, shape)
    if not np.isfinite(array).all():
        raise explain_error(InvalidValueError(f"{name} contains NaN or infinity"), {name: value})
    return array


def as_names(name: str, names: Any, count: int, default: Iterable[Any]) -> list[str]:
    """Convert ``names``, or else ``default``, to ``count`` strings."""
    if names is None:
        names = default
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"{name} must be a list of {count} names, got {names!r}")
    names = [str(entry) for entry in names]
    if len(names) != count:
        raise ValueError(f"{name} must hold {count} names, got {len(names)}")
    return names


def get_column_names(names: Any, count: int, X: Data = None) -> list[str]:
    """Return ``names``, or else the labels of the frame or result ``X``, or else numbered names."""
    default_names = (f"column {j}" for j in range(count))
    return as_names("names", names, count, get_column_labels(X) or default_names)

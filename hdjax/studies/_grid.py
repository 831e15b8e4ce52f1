"""The settings of a study."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np


class Grid(NamedTuple):
    levels: dict[str, tuple[Any, ...]]  # in the user's order, which is that of the result's axes
    traced: dict[str, np.ndarray]  # the levels that are not static, in JAX's canonical dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.levels.values()))

    @property
    def traced_shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.traced.values()))

    @property
    def n_traced_cells(self) -> int:
        return math.prod(self.traced_shape)

    def get_traced_cells(self) -> dict[str, np.ndarray]:
        """Return each traced setting's value in each combination, the last varying fastest."""
        columns = np.meshgrid(*self.traced.values(), indexing="ij")
        return {name: column.ravel() for name, column in zip(self.traced, columns, strict=True)}

    def iter_static_cells(self) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        """Yield ``(index into the result, settings)`` for each combination of static settings."""
        choices: list[Any] = [
            [slice(None)] if name in self.traced else range(len(values))
            for name, values in self.levels.items()
        ]
        for index in itertools.product(*choices):
            pairs = zip(self.levels.items(), index, strict=True)
            yield index, {name: values[i] for (name, values), i in pairs if name not in self.traced}


def as_grid(grid: Any, static: Collection[str]) -> Grid:
    if not isinstance(grid, Mapping) or not all(isinstance(name, str) for name in grid):
        raise TypeError("grid must map names to lists of values, such as {'lam': [0.1, 0.2]}")
    if not isinstance(static, Collection):
        raise TypeError(f"static must list names of the grid, got {static!r}")
    static = [static] if isinstance(static, str) else list(static)
    if unknown := [name for name in static if name not in grid]:
        raise ValueError(f"static names {unknown[0]!r}, which is not in the grid {list(grid)}")
    levels = {name: _as_levels(name, values) for name, values in grid.items()}
    return Grid(levels, {k: _as_traced(k, v) for k, v in levels.items() if k not in static})


def get_label(level: Any) -> Any:
    """Return ``level`` as displayed and stored: a number or string, equal in every process."""
    if isinstance(level, str | int | float):
        return level
    if isinstance(level, partial):
        keywords = (f"{name}={get_label(value)}" for name, value in level.keywords.items())
        arguments = ", ".join([*map(str, map(get_label, level.args)), *keywords])
        return f"{get_label(level.func)}({arguments})"
    if type(level).__repr__ is object.__repr__:
        return getattr(level, "__name__", type(level).__name__)
    return getattr(level, "__name__", normalize_repr(repr(level)))


def normalize_repr(text: str) -> str:
    """Remove what differs between processes: memory addresses, and the order within a set."""
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", text)
    return re.sub(r"(?<={)[^{}()\[\]:]+(?=})", lambda m: ", ".join(sorted(m[0].split(", "))), text)


def get_labels(levels: Sequence[Any]) -> list[Any]:
    """Return each level's label. Objects that share one, such as lambdas, get an index suffix."""
    names = [get_label(level) for level in levels]
    counts = Counter(names)
    return [
        f"{name} #{i}" if name is not level and counts[name] > 1 else name
        for i, (name, level) in enumerate(zip(names, levels, strict=True))
    ]


def has_integer_overflow(array: np.ndarray) -> bool:
    """Return whether JAX's canonical dtype would silently wrap the integers in ``array``."""
    canonical = jax.dtypes.canonicalize_dtype(array.dtype)
    return array.dtype.kind in "iu" and bool((array.astype(canonical) != array).any())


def _as_levels(name: str, values: Any) -> tuple[Any, ...]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str | Set | Mapping) or not isinstance(values, Collection):
        raise TypeError(f"grid[{name!r}] must be a list of values, got {values!r}")
    if len(values) == 0:
        raise ValueError(f"grid[{name!r}] is empty")
    return tuple(v.item() if getattr(v, "shape", None) == () else v for v in values)


def _as_traced(name: str, levels: tuple[Any, ...]) -> np.ndarray:
    hint = f"pass static=[{name!r}] to compile once for each value"
    if invalid_values := [level for level in levels if not isinstance(level, int | float)]:
        raise TypeError(
            f"grid[{name!r}] holds {invalid_values[0]!r}, which is not a number; {hint}"
        )
    array = np.asarray(levels)
    canonical = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    if has_integer_overflow(array):
        raise ValueError(f"grid[{name!r}] overflows {canonical.dtype}; {hint}")
    return canonical

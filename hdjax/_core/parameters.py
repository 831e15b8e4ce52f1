"""The parameters of a user's loss or penalty."""

from typing import Any

import jax

from hdjax._core.inputs import as_float
from hdjax._core.pytrees import as_arrays


def as_float_parameters[Parameters](name: str, parameters: Parameters, dtype: Any) -> Parameters:
    """Cast the scalars and float arrays of a loss or a penalty to ``dtype``."""
    if jax.tree_util.all_leaves([parameters]):
        decorator = "@jax.tree_util.register_dataclass"
        raise TypeError(f"{name} must be a pytree; decorate its dataclass with {decorator}")

    def cast_leaf(leaf: Any) -> Any:
        is_index_array = leaf.ndim and leaf.dtype.kind in "iub"
        return leaf if is_index_array else as_float(name, leaf, dtype)

    return jax.tree.map(cast_leaf, as_arrays(name, parameters))

"""Digests of a traced program and its data, equal in every process with the same environment."""

import dataclasses
import dis
import hashlib
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from hdjax._backends.deferred_vmap import Batch
from hdjax._backends.host import describe_device
from hdjax._core.pytrees import is_key
from hdjax.studies._grid import normalize_repr

# Equation parameters that add nothing to a finished trace: a name, the function that was traced
# into the jaxpr of a reduction, and derivative rules.
_IGNORED_PARAMS = {"name", "computation"}
_IGNORED_PARAMS |= {
    "jvp_jaxpr_fun",
    "fwd_jaxpr_thunk",
    "bwd",
    "out_trees",
    "policy",
    "tangent_rule",
}
_ARRAY_TYPES = jax.Array | np.ndarray | np.generic
_PLACEMENT_TYPES = jax.sharding.Sharding | jax.sharding.Mesh | jax.sharding.AbstractMesh
# By id: an object, kept alive so that its id is not reused, and its description.
_Visited = dict[int, tuple[Any, str]]


class Fingerprint(NamedTuple):
    digest: str
    # Host callbacks. They can read state, such as a file, that ``digest`` does not cover.
    callbacks: tuple[Any, ...]


class _Structure(NamedTuple):
    """A jaxpr's digest, without the objects that can be modified in place after tracing."""

    digest: str
    mutable_objects: list[Any]  # NumPy arrays and Python functions
    callbacks: list[Any]


# The jaxpr of a module-level jit outlives the call, so each solver is traversed once.
_structure_cache: weakref.WeakKeyDictionary[Jaxpr, _Structure] = weakref.WeakKeyDictionary()


def compute_fingerprint(jaxpr: Jaxpr) -> Fingerprint:
    """Return the digest of ``jaxpr``'s equations and constants, at every nesting depth."""
    structure = _get_structure(jaxpr)
    visited: _Visited = {}
    descriptions = (_describe_object(each, visited) for each in structure.mutable_objects)
    # This option changes random draws at lowering, and is in no equation's parameters.
    random_layout = jax.config.jax_threefry_partitionable
    digest = compute_digest([structure.digest, *descriptions, str(random_layout)])
    return Fingerprint(digest, tuple(structure.callbacks))


def compute_args_digest(args: Any) -> str:
    """Return the digest of the values in ``args``, in the dtypes that JAX converts them to."""
    arrays = (
        leaf if isinstance(leaf, jax.Array) else np.asarray(leaf, jax.dtypes.result_type(leaf))
        for leaf in jax.tree.leaves(args)
    )
    return compute_digest(map(_describe_array, arrays))


def compute_digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def get_environment(device: Any) -> dict[str, str]:
    """Return the versions and the device, which may change the digest of an unchanged study."""
    return {
        "hdjax": _compute_source_digest(),
        "jax": jax.__version__,
        "python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "device": describe_device(device),
    }


@cache
def _compute_source_digest() -> str:
    """Return hdjax's version as a digest, since commits between releases share a number."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return compute_digest(path.read_text("utf-8") for path in paths)[:16]


def _get_structure(jaxpr: Jaxpr) -> _Structure:
    if jaxpr not in _structure_cache:
        _structure_cache[jaxpr] = _build_structure(jaxpr)
    return _structure_cache[jaxpr]


def _build_structure(jaxpr: Jaxpr) -> _Structure:
    """Traverse ``jaxpr``. Its text omits nested constants, and holds memory addresses."""
    variable_indices: dict[Any, int] = {}
    mutable_objects: list[Any] = []
    callbacks: list[Any] = []

    def describe_value(value: Any) -> str:
        if isinstance(value, Jaxpr):
            nested = _get_structure(value)
            mutable_objects.extend(nested.mutable_objects)
            callbacks.extend(nested.callbacks)
            return nested.digest
        if isinstance(value, tuple | list):
            return f"({','.join(map(describe_value, value))})"
        if isinstance(value, _PLACEMENT_TYPES):
            return ""
        is_function = callable(value) and not isinstance(value, type)
        if is_function or (isinstance(value, np.ndarray) and value.ndim):
            mutable_objects.append(value)
            return "mutable"
        if isinstance(value, _ARRAY_TYPES):
            return _describe_array(value)
        return normalize_repr(repr(value))

    def describe_variable(variable: Any) -> str:
        if isinstance(variable, Literal):
            return f"{variable.aval.str_short()}={describe_value(variable.val)}"
        if variable in variable_indices:
            return str(variable_indices[variable])
        variable_indices[variable] = len(variable_indices)
        return variable.aval.str_short()

    def describe_equation(eqn: JaxprEqn) -> str:
        params = {name: value for name, value in eqn.params.items() if name not in _IGNORED_PARAMS}
        if eqn.primitive.name == "deferred_vmap":
            params["run_batch"] = _trace_solver(eqn)
        if "callback" in params:
            callbacks.append(params["callback"])
            if not eqn.outvars:  # it only logs, and its closure may hold the log
                del params["callback"]
        variables = ",".join(map(describe_variable, [*eqn.invars, *eqn.outvars]))
        texts = (f"{name}={describe_value(params[name])}" for name in sorted(params))
        return " ".join([eqn.primitive.name, variables, *texts])

    lines = [
        describe_value(jaxpr.consts),
        *map(describe_variable, [*jaxpr.constvars, *jaxpr.invars]),
        *map(describe_equation, jaxpr.eqns),
        *map(describe_variable, jaxpr.outvars),
    ]
    return _Structure(compute_digest(lines), mutable_objects, callbacks)


def _trace_solver(eqn: JaxprEqn) -> Jaxpr:
    """Return the program that ``defer_vmap`` runs on one problem, with its static options."""
    avals: list[Any] = [variable.aval for variable in eqn.invars]
    batch = Batch(avals, eqn.params["levels"])
    members = [
        jax.ShapeDtypeStruct(batch.get_member_shape(i), aval.dtype) for i, aval in enumerate(avals)
    ]
    return jax.make_jaxpr(partial(eqn.primitive.impl, **eqn.params | {"levels": ()}))(*members)


def _describe_array(array: Any) -> str:
    array = jax.random.key_data(array) if is_key(array) else array
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        array = multihost_utils.process_allgather(array, tiled=True)
    array = np.asarray(array)
    data = str(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return f"{array.dtype}{array.shape}{hashlib.sha256(data).hexdigest()}"


def _describe_object(value: Any, visited: _Visited) -> str:
    """Describe an array, or a Python function by its bytecode and the values that it reads.

    A list, dict or other object counts only by its type, since it may be a log or a cache.
    """
    if value is None or isinstance(value, int | float | complex | str | bytes):
        return repr(value)
    if id(value) not in visited:
        visited[id(value)] = value, "cycle"
        if isinstance(value, _ARRAY_TYPES) and not isinstance(value, jax.core.Tracer):
            description = _describe_array(value)
        else:
            is_named = isinstance(value, type | types.BuiltinFunctionType | np.ufunc)
            members = (_describe_object(member, visited) for member in _get_members(value))
            description = compute_digest([(value if is_named else type(value)).__name__, *members])
        visited[id(value)] = value, description
    return visited[id(value)][1]


def _get_members(value: Any) -> Iterable[Any]:
    if isinstance(value, tuple):
        return value
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, types.FunctionType):
        keyword_defaults = tuple((value.__kwdefaults__ or {}).items())
        return value.__code__, value.__defaults__, keyword_defaults, *_iter_free_values(value)
    if isinstance(value, types.MethodType):
        return value.__func__, *_get_attributes(value.__self__)
    if isinstance(value, partial):
        return value.func, value.args, *value.keywords.items()
    if not isinstance(value, type) and (callable(value) or dataclasses.is_dataclass(value)):
        return vars(type(value)).get("__call__"), *_get_attributes(value)
    return ()


def _get_attributes(value: Any) -> Iterable[tuple[str, Any]]:
    if dataclasses.is_dataclass(value):  # it may define __slots__
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return getattr(value, "__dict__", {}).items()


def _iter_free_values(function: Callable[..., Any]) -> Iterator[Any]:
    """Yield the closure variables and globals that ``function`` reads and does not assign."""
    instructions = list(_iter_instructions(function.__code__))
    assigned = {i.argval for i in instructions if i.opname in ("STORE_DEREF", "STORE_GLOBAL")}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name not in assigned and cell != types.CellType():
            yield cell.cell_contents
    for name in sorted({i.argval for i in instructions if i.opname == "LOAD_GLOBAL"} - assigned):
        value = function.__globals__.get(name)
        is_imported = callable(value) and getattr(value, "__module__", None) != function.__module__
        yield getattr(value, "__name__", None) if is_imported else value


def _iter_instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iter_instructions(constant)

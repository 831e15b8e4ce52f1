"""Limits on the memory and the batch size of a study, for each kind of device."""

from typing import Any

import jax

_CPU_CACHE_BYTES = 2**21
_CPU_MEMORY_BYTES = 2**30
# CPU solvers take one problem at a time, so a larger batch would only delay progress reports.
_CPU_SOLVER_BATCH_SIZE = 128
_ASSUMED_DEVICE_BYTES = 2**33  # where the allocator reports no limit
# A solver's workspace is not in the trace. On an accelerator it is estimated as a multiple of the
# solver's inputs, plus the matrices of a working set.
_WORKSPACE_FACTOR, _WORKSPACE_BYTES = 8, 2**22


def get_memory_limit(device: Any) -> int:
    """Return the bytes that a study may use. It ignores current usage, so that all hosts agree."""
    if device.platform == "cpu":
        return _CPU_MEMORY_BYTES
    # The statistics are None under XLA_PYTHON_CLIENT_ALLOCATOR=platform.
    statistics = jax.local_devices(backend=device.platform)[0].memory_stats() or {}
    return (statistics.get("bytes_limit") or _ASSUMED_DEVICE_BYTES) // 4


def get_max_batch_size(device: Any, peak_bytes: int, solver_input_bytes: int) -> int:
    """Return how many members of these sizes fit in a CPU's cache or an accelerator's memory."""
    if device.platform == "cpu":
        size = _CPU_CACHE_BYTES // max(peak_bytes, 256)
        return max(1, min(size, _CPU_SOLVER_BATCH_SIZE) if solver_input_bytes else size)
    workspace = solver_input_bytes and _WORKSPACE_FACTOR * solver_input_bytes + _WORKSPACE_BYTES
    return max(1, get_memory_limit(device) // max(peak_bytes + workspace, 4096))

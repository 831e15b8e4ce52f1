import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

import hdjax
from tests.studies.worker import run_study


def start_worker(*args):
    command = [sys.executable, "-m", "tests.studies.worker", *map(str, args)]
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment)


def test_a_killed_study_resumes(tmp_path):
    assert start_worker(tmp_path, "killed").wait() == -signal.SIGKILL
    (block,) = tmp_path.glob("*.npz")
    stored = block.read_bytes()
    assert len([*tmp_path.glob(".*.tmp")]) == 1
    np.testing.assert_array_equal(run_study(tmp_path), run_study(None))
    assert not any(tmp_path.glob(".*.tmp"))
    assert block.read_bytes() == stored


def test_two_hosts_both_get_the_single_host_result(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    hosts = [start_worker(tmp_path, port, rank) for rank in range(2)]
    try:
        assert [host.wait() for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    expected = run_study(None)
    for rank in range(2):
        values, eager, gradient, traced = np.load(tmp_path / f"{rank}.npz").values()
        np.testing.assert_array_equal(values, expected)
        np.testing.assert_array_equal([eager, traced], expected[[1, 1]])
        np.testing.assert_allclose(gradient, 2 * expected[1].sum(), rtol=1e-5)
        on_first_device = [*np.load(tmp_path / f"first-device-{rank}.npz").values()]
        np.testing.assert_array_equal(on_first_device, expected[[1, 1]])
    np.testing.assert_array_equal(hdjax.load_study(tmp_path / "first-device").values, expected)

"""The tests that change PyTorch for good, or that take two processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import backend_registration

HERE = Path(__file__).parent


def run(*arguments, **variables):
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(HERE.parents[1])]))
    result = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=HERE.parents[1],
        env=os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"} | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.skipif(torch.accelerator.is_available(), reason="PyTorch takes only one kind of accelerator")
@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this PyTorch takes no device that is written in Python",
)
def test_on_a_stand_in_accelerator():
    """In one process, which imports the libraries once. `on_stand_in` must be the first to load skipscope."""
    names = "stand_in_rules", "on_stand_in", "watching_on_stand_in", "commands_on_stand_in"
    files = [str(HERE / f"{name}.py") for name in names]
    run("pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *files)


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.skipif(torch.__version__ < "2.7", reason="this PyTorch cannot run fully_shard on a CPU")
def test_two_processes_with_shards_get_the_plain_models_verdict():
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--local-addr=127.0.0.1",
    ]
    printed = run(*launcher, "--rdzv-endpoint=127.0.0.1:0", str(HERE / "sharded.py"), GLOO_SOCKET_IFNAME="lo")
    assert printed.count("passed") == 2

"""The memory that a process may take."""

import math
import resource

import jax
import pytest

from jaxcso._core import hardware

GROUPS = {
    "none": ({}, math.inf),
    "v2 without a limit": ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "max\n"}, math.inf),
    "v2, on a job's parent": (
        {
            "proc/self/cgroup": "0::/jobs/7\n",
            "sys/fs/cgroup/jobs/memory.max": "5\n",
            "sys/fs/cgroup/jobs/7/memory.max": "9\n",
        },
        5,
    ),
    "v1, in a container that hides its path": (
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/box\n4:memory:/box\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "7\n",
        },
        7,
    ),
}


@pytest.mark.parametrize("name", GROUPS)
def test_a_control_groups_limit_is_found(name, tmp_path):
    files, limit = GROUPS[name]
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert hardware._cgroup_limit(tmp_path) == limit


@pytest.mark.parametrize("limited", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_a_resource_limit_counts(limited, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (2**20 if kind == limited else resource.RLIM_INFINITY,) * 2)
    with jax.default_device("cpu"):
        assert hardware.device_memory() == 2**20

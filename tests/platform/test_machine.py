"""The memory check, on made-up /proc and /sys trees and under real limits."""

import os
import re
import resource
from pathlib import Path

import pytest

import tastore
from tastore._platform.machine import memory_limit
from tests.faults.processes import in_a_child, isolated

MIB = 2**20
MEMINFO = (
    "MemTotal:  9000000 kB\nMemAvailable:    1024000 kB\nSwapFree:  0 kB\nHugePages_Total: 0\n"
)
V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"
    "40 36 0:36 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)
UNLIMITED = 9223372036854771712
# Each: /proc/self/cgroup, /proc/self/mountinfo, the files under /sys/fs/cgroup, and the MiB left.
TREES = {
    "no groups": ("", "", {}, 1000),
    "v2 without a limit": ("0::/a\n", V2, {"a/memory.max": "max"}, 1000),
    "v2 above the machine": ("0::/a\n", V2, {"a/memory.max": 5000 * MIB}, 1000),
    "v2 container": ("0::/\n", V2, {"memory.max": 300 * MIB}, 300),
    "v2 own group": ("0::/a/b:c\n", V2, {"a/b:c/memory.max": 200 * MIB, "x/memory.max": MIB}, 200),
    "v2 parent": ("0::/a/b\n", V2, {"a/memory.max": 100 * MIB, "a/b/memory.max": 200 * MIB}, 100),
    "v2 outside its namespace": (
        "0::/../x\n",
        V2,
        {"memory.max": 50 * MIB, "../x/memory.max": 1},
        50,
    ),
    "v2 in use, cached files apart": (
        "0::/\n",
        V2,
        {"memory.max": 300 * MIB, "memory.stat": f"anon {MIB}\nfile {99 * MIB}\nshmem {2 * MIB}"},
        297,
    ),
    "v2 over its limit": ("0::/\n", V2, {"memory.max": MIB, "memory.stat": f"anon {2 * MIB}"}, 0),
    "v2 mounted under a name with a space": (
        "0::/\n",
        V2.replace("/sys/fs/cgroup", r"/sys/fs/cgroup/a\040b"),
        {"a b/memory.max": 70 * MIB},
        70,
    ),
    "v1 parent": (
        "4:memory:/a/b\n1:cpu:/other\n0::/\n",
        V1.format(top="/"),
        {
            "memory/memory.limit_in_bytes": UNLIMITED,
            "memory/a/memory.limit_in_bytes": 400 * MIB,
            "memory/a/memory.stat": f"rss 0\ntotal_rss {100 * MIB}\ntotal_cache {200 * MIB}",
            "memory/a/b/memory.limit_in_bytes": UNLIMITED,
            "memory/other/memory.limit_in_bytes": MIB,
        },
        300,
    ),
    "v1 container": (
        "4:hugetlb,memory:/docker/abc/job\n",
        V1.format(top="/docker/abc"),
        {"memory/memory.limit_in_bytes": 500 * MIB, "memory/job/memory.limit_in_bytes": 80 * MIB},
        80,
    ),
    "v1 parent out of sight": (
        "4:memory:/\n",
        V1.format(top="/pod/abc"),
        {"memory/memory.stat": f"hierarchical_memory_limit {60 * MIB}"},
        60,
    ),
}


def plant(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(content))


@pytest.mark.parametrize(("groups", "mounts", "files", "left"), TREES.values(), ids=TREES)
def test_the_tightest_limit_counts(tmp_path, groups, mounts, files, left):
    plant(tmp_path / "proc", {"meminfo": MEMINFO, "self/cgroup": groups, "self/mountinfo": mounts})
    plant(tmp_path / "sys/fs/cgroup", {name: f"{content}\n" for name, content in files.items()})
    assert memory_limit(tmp_path) == left * MIB


def test_free_swap_counts(tmp_path):
    plant(tmp_path, {"proc/meminfo": MEMINFO.replace("SwapFree:  0", "SwapFree:  2048")})
    assert memory_limit(tmp_path) == 1002 * MIB


def test_without_proc_all_memory_counts(tmp_path):
    assert memory_limit(tmp_path) == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def ask_for_too_much(path, limit, used):
    ta = tastore.create(path, "f4", 2**28)
    kib = re.search(used + r":\s+(\d+)", Path("/proc/self/status").read_text())[1]
    resource.setrlimit(getattr(resource, limit), (1024 * int(kib) + 2**28,) * 2)
    with pytest.raises(tastore.InvalidArgumentError) as caught:
        ta.index()
    assert isinstance(caught.value, MemoryError)
    assert 2**27 < memory_limit() <= 2**28 + 2**22


@pytest.mark.parametrize(("limit", "used"), [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")])
def test_a_limit_on_the_process_refuses_a_large_result(path, limit, used):
    isolated(in_a_child, ask_for_too_much, path, limit, used)

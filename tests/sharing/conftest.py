import os
import subprocess
from contextlib import ExitStack

import pytest

from tests.faults.conftest import tally
from tests.sharing.stores import KINDS

__all__ = ["tally"]


@pytest.fixture(params=KINDS, ids=lambda kind: kind.name)
def kind(request):
    """Arrays of both layouts, and records."""
    return request.param


@pytest.fixture
def as_root():
    """Marks a test that needs root."""


def pytest_collection_modifyitems(items):
    # As a marker, since pytest sums those up in one line for a file.
    for item in items:
        if "as_root" in getattr(item, "fixturenames", ()) and os.geteuid() != 0:
            item.add_marker(pytest.mark.skip("needs root"))


@pytest.fixture
def mount(as_root):
    """Return ``mount(folder, *arguments)``. What it mounts goes at the end of the test."""
    with ExitStack() as mounts:

        def mount_at(folder, *arguments):
            folder.mkdir(exist_ok=True)
            done = subprocess.run(["mount", *arguments, folder], capture_output=True, text=True)
            if done.returncode:
                pytest.skip(f"cannot mount: {done.stderr}")
            mounts.callback(subprocess.run, ["umount", "--lazy", folder], check=True)
            return folder

        yield mount_at


@pytest.fixture
def small_disk(mount, tmp_path):
    return mount(tmp_path / "disk", "-t", "tmpfs", "-o", "size=6m", "tmpfs")

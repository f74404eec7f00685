"""Many processes append at once, and some are killed: no part is lost or doubled."""

import runpy
import subprocess
import sys
from itertools import count

import tastore
from tests.faults.injection import Fault, intercepted
from tests.faults.processes import Child, isolated, together
from tests.links.support import array_part, tags_of
from tests.support import ROOT


def link_or_die(part, path, call):
    with intercepted(Fault("die", call), ["create_file", "write_at", "sync", "remove_file"]):
        assert part in tastore.link([part], path, if_exists="append").parts


def link_despite_kills(rank, path, parts):
    """Link each part in a child that dies at its first call, then at its second, until one ends.

    Another worker does the same with some of the same parts. Return the number of kills.
    """
    kills = 0
    for part in parts[rank % 4 :: 4]:
        for call in count():
            child = Child(link_or_die, part, path, call)
            is_killed = child.was_killed()
            child.result(killed=is_killed)
            if not is_killed:
                break
            kills += 1
    return kills


def test_appends_with_kills_lose_and_double_nothing(tmp_path):
    parts = [array_part(tmp_path / f"part-{n}", [2 * n, 2 * n + 1]) for n in range(12)]
    before = sorted(tmp_path.iterdir())
    assert sum(isolated(together, 6, link_despite_kills, tmp_path, parts)) >= 2 * len(parts)
    link = tastore.open(tmp_path)
    tags = tags_of(link)
    assert (link.version, sorted(link.parts), sorted(tags)) == (12, sorted(parts), list(range(24)))
    for version in range(1, 13):
        assert tags_of(tastore.open(tmp_path, version=version)) == tags[: 2 * version]
    tastore.delete(tmp_path)
    assert sorted(tmp_path.iterdir()) == before


def test_the_array_job_links_every_task_once(tmp_path):
    example = ROOT / "examples" / "slurm_array_job.py"
    command = [sys.executable, example, "out", "--tasks", "2"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "Version 2 has 200 records in 2 parts, and 0 are missing." in done.stdout
    runpy.run_path(example)["run_task"](tmp_path / "out", 1, 2)  # As if it were started again.
    ds = tastore.records.open(tmp_path / "out")
    assert (ds.version, len(ds)) == (2, 200)

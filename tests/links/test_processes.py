"""Many processes append at once, and some are killed: no part is lost or doubled."""

import subprocess
import sys

import tastore
from tests.links.support import array_part, tags_of
from tests.support import ROOT, run_python

# Each part is linked by a child that is killed at its first change of a file, then by one that is
# killed at its second, and so on until one ends. Another worker does the same with the same part.
WORKERS = """
    import itertools, os, signal, sys, tastore
    from tastore._platform import system

    def link_and_die(part, step):
        steps = itertools.count()
        def watched(call):
            def run(*args):
                if next(steps) == step:
                    os.kill(os.getpid(), signal.SIGKILL)
                return call(*args)
            return run
        for name in ("create_file", "write_at", "sync", "remove_file"):
            setattr(system, name, watched(getattr(system, name)))
        link = tastore.link([part], sys.argv[1], if_exists="append")
        assert part in map(str, link.parts)

    def start(task, *args):
        if pid := os.fork():
            return pid
        try:
            task(*args)
            os._exit(0)
        finally:
            sys.excepthook(*sys.exc_info())
            os._exit(1)

    def work(parts):
        for part in parts:
            for step in itertools.count():
                child = start(link_and_die, part, step)
                status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
                assert status in (0, -signal.SIGKILL)
                if not status:
                    break
                os.write(1, b"k")

    workers = [start(work, sys.argv[2 + number % 4 :: 4]) for number in range(6)]
    assert [os.waitpid(pid, 0)[1] for pid in workers] == [0] * 6
"""


def test_appends_with_kills_lose_and_double_nothing(tmp_path):
    parts = [array_part(tmp_path / f"part-{n}", [2 * n, 2 * n + 1]) for n in range(12)]
    before = sorted(tmp_path.iterdir())
    assert run_python(WORKERS, tmp_path, *parts).count("k") >= 2 * len(parts)
    link = tastore.open(tmp_path)
    tags = tags_of(link)
    assert (link.version, sorted(link.parts), sorted(tags)) == (12, sorted(parts), list(range(24)))
    for version in range(1, 13):
        assert tags_of(tastore.open(tmp_path, version=version)) == tags[: 2 * version]
    tastore.delete(tmp_path)
    assert sorted(tmp_path.iterdir()) == before


def test_the_array_job_links_every_task_once(tmp_path):
    command = [sys.executable, ROOT / "examples" / "slurm_array_job.py", "out", "--tasks", "2"]
    for _ in range(2):
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=300)
        assert done.returncode == 0, done.stderr
        assert "Version 2 has 200 records in 2 parts, and 0 are missing." in done.stdout

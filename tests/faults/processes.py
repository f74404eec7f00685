"""Running test code in other processes, so that a crash or a hang fails one test and no more."""

import faulthandler
import functools
import multiprocessing
import os
import pickle
import signal
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import tastore

PATIENCE = 180  # Seconds without a sign of life that count as a hang.


def alive():
    """Tell the watchdog that this process is making progress."""
    signal.alarm(PATIENCE)


@functools.cache
def _interpreter():
    # Not pytest's own process: forking that is slow and unsafe once it has loaded a framework.
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _import_everything)


def _import_everything():
    """Load what is imported on first use, such as pandas by pyarrow, or every fork would."""
    with tempfile.TemporaryDirectory() as folder:
        tastore.create(f"{folder}/array", "int8", compression="zstd").write(0, 1).close()


def _watched(function, args):
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)
    alive()
    try:
        return function(*args)
    finally:
        signal.alarm(0)


def isolated(function, *args):
    """Return ``function(*args)`` from an interpreter that is fit to fork."""
    try:
        return _interpreter().submit(_watched, function, args).result()
    except BrokenProcessPool:
        _interpreter.cache_clear()
        raise AssertionError("The interpreter crashed or hung: see its stderr.") from None


class Child:
    """A forked process that runs ``function(*args)``."""

    def __init__(self, function, *args):
        self._outcome = tempfile.TemporaryFile()  # noqa: SIM115
        self.pid = os.fork()
        if self.pid == 0:
            try:
                alive()
                try:
                    outcome = None, function(*args)
                except BaseException:
                    outcome = traceback.format_exc(), None
                pickle.dump(outcome, self._outcome)
                self._outcome.flush()
            finally:
                os._exit(0)

    def result(self, killed=False):
        """Wait for the end, and return the function's result or raise its failure."""
        remaining = signal.alarm(0)  # The child has a watchdog of its own.
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        signal.alarm(remaining)
        with self._outcome as file:
            file.seek(0)
            failure, result = pickle.load(file) if status == 0 else (None, None)
        assert failure is None, failure
        assert status == (-signal.SIGKILL if killed else 0), f"The child ended with {status}."
        return result

    def was_killed(self):
        """Wait for the end, and tell whether a signal brought it. Call `result` afterwards."""
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT).si_code == os.CLD_KILLED

    def is_running(self):
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        self.result(killed=True)


def in_a_child(function, *args):
    """Return ``function(*args)`` from a fork, which may spoil its process."""
    return Child(function, *args).result()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def together(count, function, *args):
    """Run ``function(rank, *args)`` in `count` processes that start at once."""
    barrier = multiprocessing.get_context("fork").Barrier(count)

    def run(rank):
        barrier.wait()
        return function(rank, *args)

    children = [Child(run, rank) for rank in range(count)]
    return [child.result() for child in children]

"""The command as a process: terminals, pipes, signals and memory."""

import fcntl
import os
import pty
import signal
import struct
import subprocess
import sys
import termios
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tastore
from tests.support import run_python

MODULE = [sys.executable, "-m", "tastore"]
MIB = 2**20


def after(preparation):
    code = f"import sys\n{preparation}\nfrom tastore._cli import main\nsys.exit(main())"
    return [sys.executable, "-c", code]


@pytest.fixture(autouse=True)
def small_array(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("in.npy", np.ones((40_000, 2)))
    tastore.create("old", "float64", element_shape=(2,)).unstack(np.load("in.npy")).close()


@pytest.mark.parametrize("has_tqdm", [True, False])
def test_a_terminal_gets_progress_if_tqdm_is_there(has_tqdm):
    command = MODULE if has_tqdm else after("sys.modules['tqdm'] = None")
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with subprocess.Popen([*command, "import", "in.npy", "new"], stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # How Linux says that the other end has closed.
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    assert (process.returncode, len(tastore.open("new"))) == (0, 40_000)
    assert b"40000/40000" in shown if has_tqdm else not shown


def test_a_closed_pipe_is_silent():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*MODULE, "info", "old"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, b"")


@pytest.mark.parametrize(
    ("number", "arguments"),
    [
        (signal.SIGINT, ["import", "in.npy", "new"]),
        (signal.SIGINT, ["export", "old", "out.parquet"]),
        (signal.SIGTERM, ["export", "old", "out.zarr"]),
        (signal.SIGTERM, ["copy", "old", "new"]),
    ],
)
def test_a_signal_midway_leaves_nothing(number, arguments):
    # The signal comes when the progress bar first moves, which is after the first block.
    preparation = f"""
import signal, tqdm.auto
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.stderr.isatty = lambda: True
tqdm.auto.tqdm.update = lambda bar, count: signal.raise_signal({number})
"""
    done = subprocess.run([*after(preparation), *arguments], capture_output=True, timeout=300)
    assert done.returncode == 128 + number
    assert b"Traceback" not in done.stderr
    assert sorted(os.listdir()) == ["in.npy", "old"]


def test_a_full_disk_gets_one_line_and_leaves_nothing():
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    command = [*after(limit), "export", "old", "out.arrow"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 2
    assert done.stderr == f"tastore: error: {os.getcwd()}/out.arrow: File too large.\n"
    assert sorted(os.listdir()) == ["in.npy", "old"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_no_import_or_export_holds_the_whole_array():
    values = np.zeros((384, MIB // 8))
    np.savez_compressed("fortran.npz", values.T)
    lists = pa.table({"x": pa.FixedSizeListArray.from_arrays(values.reshape(-1), MIB // 8)})
    pq.write_table(lists, "one_group.parquet", compression="none", use_dictionary=False)
    with pa.ipc.new_file("one_batch.arrow", lists.schema) as writer:
        writer.write_table(lists)
    code = """
        import os, re, sys, tastore._exchange.files.formats
        from tastore._cli import main

        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024

        start = peak()
        for source in ["fortran.npz", "one_group.parquet", "one_batch.arrow"]:
            assert main(["import", source, "big", "--force"]) == 0
            os.remove(source)
        for target in ["out.npz", "out.zarr", "out.parquet"]:
            assert main(["export", "big", target]) == 0
        assert main(["import", "out.zarr", "big", "--force"]) == 0
        print(peak() - start)
    """
    assert int(run_python(code).split()[-1]) < 256


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_mapped_files_do_not_stay_in_memory():
    torch, h5py = pytest.importorskip("torch"), pytest.importorskip("h5py")
    pytest.importorskip("safetensors")
    values = np.zeros((192, MIB // 8))
    torch.save(torch.from_numpy(values), "in.pt")
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", values.shape, values.dtype)
    code = """
        import re, h5py, safetensors, torch, tastore._exchange.files.formats
        from tastore._cli import main

        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024

        assert main(["import", "in.npy", "small"]) == 0  # For the modules that load on use.
        start = peak()
        assert main(["import", "in.h5", "big"]) == 0
        assert main(["export", "big", "out.safetensors"]) == 0
        for source in ["in.pt", "out.safetensors"]:
            assert main(["import", source, "big", "--torch", "--force"]) == 0
        print(peak() - start)
    """
    assert int(run_python(code).split()[-1]) < 128

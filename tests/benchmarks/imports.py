"""Time `tastore import` of a large file against its own library's read and NumPy's save.

python tests/benchmarks/imports.py
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import safetensors.numpy
from timing import report

import tastore

TARGET = 2
WIDTH = 4096  # 16 KiB an element
READS = {
    "safetensors": "import safetensors.numpy as st; values = st.load_file('source')['x']",
    "HDF5": "import h5py; values = h5py.File('source')['x'][...]",
}
SAVE = "import os, numpy; file = open('out', 'wb'); numpy.save(file, values); file.flush()"
IMPORT = "from tastore._cli import main; assert main(['import', 'source', 'out']) == 0"
PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"


def write_source(kind, file, values):
    if kind == "safetensors":
        safetensors.numpy.save_file({"x": values}, file)
    else:
        with h5py.File(file, "w") as root:
            root["x"] = values


def measure(code, folder):
    """Return the seconds and the peak MiB of a new process, with nothing else left to write."""
    out = Path(folder, "out")
    shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)
    os.sync()
    started = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", f"{code}; {PEAK}"], cwd=folder)
    return time.perf_counter() - started, int(printed.split()[-1]) / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=READS, default=list(READS))
    parser.add_argument("--directory", help="where the files go; not a tmpfs")
    args = parser.parse_args()
    length = int(args.gib * 2**30 / (4 * WIDTH))
    values = np.add.outer(np.arange(length, dtype="f4"), np.linspace(0, 1, WIDTH, dtype="f4"))

    print("| Source | Program | Seconds | Peak MiB | tastore ÷ this |\n|---|---|---:|---:|---:|")
    checks = {}
    for kind in args.only:
        programs = {
            "read and save": f"{READS[kind]}; {SAVE}",
            "read, save and fsync": f"{READS[kind]}; {SAVE}; os.fsync(file.fileno())",
            "tastore import": IMPORT,
        }
        with tempfile.TemporaryDirectory(dir=args.directory) as folder:
            write_source(kind, Path(folder, "source"), values)
            rounds = [
                {name: measure(code, folder) for name, code in programs.items()}
                for _ in range(args.rounds)
            ]
            assert np.array_equal(tastore.open(Path(folder, "out"))[::997], values[::997])
        seconds = {name: statistics.median(one[name][0] for one in rounds) for name in programs}
        ratios = {name: seconds["tastore import"] / seconds[name] for name in programs}
        for name in programs:
            peak = max(one[name][1] for one in rounds)
            print(f"| {kind} | {name} | {seconds[name]:.2f} | {peak:,.0f} | {ratios[name]:.2f} |")
        is_within = ratios["read and save"] <= TARGET
        checks[f"{kind} takes at most {TARGET} times the read and the save"] = is_within
    return report(checks)


if __name__ == "__main__":
    sys.exit(main())

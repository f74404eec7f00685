"""Store the lines of a text file as ragged arrays, and read them from another process."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tastore

TEXT = Path(__file__).parent.parent / "README.md"


def store(path: Path) -> None:
    with tastore.create(path, "uint8", element_shape=[None], attrs={"source": TEXT.name}) as ta:
        for line in TEXT.read_bytes().splitlines():
            if line.strip():
                ta.append(np.frombuffer(line, np.uint8))
        print(
            f"Stored {len(ta)} lines of {TEXT.name}, {ta.nbytes:,} bytes, as a {ta.layout} array."
        )
    print("Its files:", ", ".join(sorted(file.name for file in path.iterdir())), flush=True)


def load(path: Path) -> None:
    ta = tastore.open(path)
    print(f"Another process opened it: shape {ta.shape}, attrs {ta.attrs}.")
    print("The first line:", ta.read(0).tobytes().decode())

    # gather stacks, so it takes lines of one length. The index has the lengths without the values.
    lengths = ta.index()["nbytes"].to_numpy()
    chosen = np.flatnonzero(lengths == np.bincount(lengths).argmax())[:3]
    print(f"gather({chosen.tolist()}) has shape {ta.gather(chosen).shape}.")
    print(f"concat() has shape {ta.concat().shape}, and verify() finds {len(ta.verify())} damaged.")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        load(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            store(Path(folder, "lines.tastore"))
            subprocess.run([sys.executable, __file__, Path(folder, "lines.tastore")], check=True)

"""An array job: each task writes a part of its own, and then adds it to one dataset.

    sbatch --array=0-7 --wrap "python examples/slurm_array_job.py /shared/features"

Without SLURM, this starts the tasks as local processes, and then reads what they made:

    python examples/slurm_array_job.py features --tasks 8

A task that is killed and started again goes on where it stopped, and is linked only once.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import tastore
from tastore import records
from tastore.records import Field

NAMES = [f"doc-{number}" for number in range(200)]
FIELDS = {"name": str, "features": Field("float32", [None, 16])}


def features_of(name):
    """Stands in for a model."""
    random = np.random.default_rng(list(name.encode()))
    return random.standard_normal((random.integers(1, 20), 16), np.float32)


def run_task(folder, task, task_count):
    with records.create(folder / f"part-{task}", FIELDS, key="name", if_exists="open") as part:
        for name in part.missing_keys(NAMES[task::task_count]):
            part.by_key[name] = {"features": features_of(name)}
    tastore.link([part.path], folder, if_exists="append").close()


def run_locally(folder, task_count):
    command = [sys.executable, __file__, folder]
    job = os.environ | {"SLURM_ARRAY_TASK_COUNT": str(task_count)}
    tasks = [
        subprocess.Popen(command, env=job | {"SLURM_ARRAY_TASK_ID": str(task)})
        for task in range(task_count)
    ]
    statuses = [task.wait() for task in tasks]
    if any(statuses):
        sys.exit("A task failed. Run this again to finish.")
    with records.open(folder) as ds:
        print(
            f"Version {ds.version} has {len(ds)} records in {len(ds.parts)} parts, and "
            f"{len(ds.missing_keys(NAMES))} are missing."
        )
        print("doc-7 has features of shape", ds.by_key["doc-7"]["features"].shape)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="on a filesystem that all tasks share")
    parser.add_argument("--tasks", type=int, default=4, help="how many to start, without SLURM")
    args = parser.parse_args()
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        task, count = (int(os.environ[f"SLURM_ARRAY_TASK_{name}"]) for name in ("ID", "COUNT"))
        run_task(args.folder, task, count)
    else:
        run_locally(args.folder, args.tasks)


if __name__ == "__main__":
    main()

"""The raw ops against what TensorFlow's kernels did."""

import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def replay(traces):
    command = [sys.executable, HERE / "replay_traces.py", traces, "--ops", "tastore.raw_ops"]
    command += ["--error-type", "tastore.TensorArrayError", "--check-classes"]
    return subprocess.run(command, capture_output=True, text=True).stdout


def test_all_recorded_traces_agree():
    assert replay(HERE / "traces.jsonl.gz") == "1500 of 1500 traces agree\n"


def test_traces_recorded_now_with_another_seed_agree(tmp_path, long):
    pytest.importorskip("tensorflow")
    count, traces = 5000 if long else 400, tmp_path / "traces.jsonl.gz"
    command = [sys.executable, HERE / "record_traces.py", "--seed", "2", "--count", str(count)]
    subprocess.run([*command, "--output", traces], check=True, capture_output=True)
    assert replay(traces) == f"{count} of {count} traces agree\n"

"""The raw ops against what TensorFlow's kernels did."""

import gzip
import json
from pathlib import Path

import pytest

from tests.conformance.replay_traces import first_disagreement


@pytest.fixture
def recorded():
    with gzip.open(Path(__file__).with_name("traces.jsonl.gz")) as lines:
        yield map(json.loads, lines)


def test_all_recorded_traces_agree(recorded):
    problems = list(map(first_disagreement, recorded))
    assert (len(problems), list(filter(None, problems))) == (1500, [])


@pytest.mark.parametrize(
    "change",
    [
        lambda step: step["outputs"]["size"].update(data=[-1]),
        lambda step: step["outputs"]["size"].update(dtype="int64"),
        lambda step: step["outputs"]["size"].update(shape=[1]),
        lambda step: step.update(error="InvalidArgumentError", kind="any"),
    ],
    ids=["value", "dtype", "shape", "error"],
)
def test_a_changed_trace_disagrees(recorded, change):
    steps = ((trace, step) for trace in recorded for step in trace["steps"])
    trace, step = next(pair for pair in steps if "size" in pair[1].get("outputs", ()))
    change(step)
    assert "TensorArraySizeV3" in first_disagreement(trace)


def test_traces_recorded_now_with_another_seed_agree(long):
    tf = pytest.importorskip("tensorflow")
    from tests.conformance.record_traces import record_trace

    with tf.device("/CPU:0"):
        traces = [record_trace(2, number) for number in range(5000 if long else 20)]
    assert list(filter(None, map(first_disagreement, traces))) == []

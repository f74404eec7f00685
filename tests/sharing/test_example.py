import subprocess
import sys

from tests.support import ROOT


def test_the_queue_example_hands_out_every_clip_once():
    command = [sys.executable, ROOT / "examples" / "producer_consumer.py"]
    printed = subprocess.run(
        command, capture_output=True, text=True, timeout=300, check=True
    ).stdout
    assert "200 clips" in printed
    assert "each taken exactly once: True" in printed
    assert "all samples arrived: True" in printed

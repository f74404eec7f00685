"""The examples run, and do what they say. The queue's and TensorFlow's are tested with those."""

import re
import subprocess
import sys

import pytest

import tastore
from tests.support import ROOT


def run(name, *args, folder):
    command = [sys.executable, ROOT / "examples" / name, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_quickstart_reads_back_in_another_process(tmp_path):
    printed = run("quickstart.py", folder=tmp_path)
    assert "The first line: # tastore" in printed
    assert "finds 0 damaged" in printed


@pytest.mark.parametrize(
    ("name", "args", "loss"),
    [
        ("train_rnn_scan.py", ["--steps", 30, "--updates", 4], r"([\d.]+) bits per byte"),
        ("embedding_table.py", ["--updates", 20], r"held-out loss ([\d.]+)"),
    ],
)
def test_training_lowers_the_loss(tmp_path, name, args, loss):
    pytest.importorskip("torch")
    first, *_, last = map(float, re.findall(loss, run(name, *args, folder=tmp_path)))
    assert last < first


def test_the_activation_cache_resumes_and_agrees_with_its_model(tmp_path):
    pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    # A tiny model with random weights, so that the test needs no download.
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "two"]
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path / "model")
    config = transformers.BertConfig(
        vocab_size=7, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    transformers.BertModel(config).save_pretrained(tmp_path / "model")
    (tmp_path / "lines.txt").write_bytes("\ufeffone two\r\n\r\ntwo one two".encode())

    arguments = "cache_activations.py", "lines.txt", "--model", "model"
    assert "0 of 3 lines are cached already" in run(*arguments, folder=tmp_path)
    printed = run(*arguments, folder=tmp_path)
    assert "3 of 3 lines are cached already" in printed
    assert float(re.search(r"from the model is (\S+)\.\n", printed)[1]) < 1e-5
    shapes = tastore.open(tmp_path / "lines.tastore").index()["shape"].to_pylist()
    assert shapes == [[4, 8], [2, 8], [5, 8]]

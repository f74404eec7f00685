"""The commands on arrays in object storage."""

import json

import numpy as np

import tastore
from tests.exchange import s3_server
from tests.support import assert_same

s3, s3_port = s3_server.s3, s3_server.s3_port


def test_every_command_takes_a_url(cli, s3):
    values = np.arange(40_000 * 2).reshape(-1, 2)
    np.save("in.npy", values)
    cli("import", "in.npy", s3.url)
    assert "--force" in cli.fails("import", "in.npy", s3.url)
    facts = json.loads(cli("info", s3.url, "--json"))
    assert (facts["path"], facts["states"]["written"]) == (s3.url, 40_000)
    assert facts["disk_bytes"] == sum(map(len, s3.contents().values()))
    assert "[79998 79999]" in cli("show", s3.url, -1)
    assert "intact" in cli("verify", s3.url)
    cli("export", s3.url, "out.npy")
    assert_same(np.load("out.npy"), values)
    cli("copy", s3.url, "local")
    assert_same(tastore.open("local")[:], values)
    cli("copy", "local", s3.url, "--force")
    assert "local path" in cli.fails("export", "local", f"{s3.url}.npy")


def test_every_command_takes_records_at_a_url(cli, s3):
    np.savez("in.npz", x=[[1, 2], [3, 4]], k=[7, 8])
    cli("import", "in.npz", s3.url, "--records", "--key", "k")
    facts = json.loads(cli("info", s3.url, "--json"))
    assert (facts["key"], facts["disk_bytes"]) == ("k", sum(map(len, s3.contents().values())))
    assert "[3 4]" in cli("show", s3.url, 1)
    assert "int64" in cli("info", f"{s3.url}/x")
    assert "intact: 2 records" in cli("verify", s3.url)
    cli("export", s3.url, "out.parquet")
    cli("import", "out.parquet", "local", "--records")
    assert tastore.records.open("local").by_key[8]["x"].tolist() == [3, 4]

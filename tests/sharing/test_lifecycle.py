"""Creating, replacing and deleting an array that others are using."""

import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import tastore
from tests.faults.arrays import miniature
from tests.faults.processes import isolated, together
from tests.support import assert_same, file_bytes


def resume_and_append(rank, form, folder):
    for number in range(8):
        form.create(folder / f"{number}" / "array", if_exists="open").append(form.value(rank))


def test_many_processes_create_or_open_one_array(form, tmp_path):
    isolated(together, 4, resume_and_append, form, tmp_path)
    for folder in tmp_path.iterdir():
        assert [entry.name for entry in folder.iterdir()] == ["array"]
        assert sorted(element[0, 0] for element in tastore.open(folder / "array")) == [0, 1, 2, 3]


def create_exclusively(rank, folder):
    won = []
    for number in range(20):
        with suppress(FileExistsError):
            tastore.create(folder / f"{number}", "int8", attrs={"maker": rank})
            won.append(number)
    return won


def test_of_racing_creates_exactly_one_succeeds(tmp_path):
    wins = isolated(together, 3, create_exclusively, tmp_path)
    assert sorted(number for won in wins for number in won) == list(range(20))
    for rank, won in enumerate(wins):
        assert all(tastore.open(tmp_path / f"{n}").attrs["maker"] == rank for n in won)


def churn(rank, path, rounds):
    """Nothing but "it is gone" may come of a race."""
    with miniature():
        for _ in range(rounds):
            if rank < 3:
                ta = tastore.create(path, "int64", if_exists=("open", "open", "replace")[rank])
            try:
                if rank < 3:
                    assert ta[ta.append(rank)] == rank
                    ta.grad_sources()
                    ta.flush()
                elif rank == 3:
                    assert set(map(int, tastore.open(path)[:])) <= {0, 1, 2}
                else:
                    tastore.create(path, "int64", if_exists="open")
                    tastore.delete(path)
            except FileNotFoundError as error:
                assert isinstance(error, tastore.TensorArrayError)
                assert "is not a tastore array" not in str(error), error


def test_resuming_is_safe_beside_replace_and_delete(path, long):
    isolated(together, 6, churn, path, 150 if long else 40)
    assert list(path.parent.iterdir()) in ([], [path])


USES = {
    "len": len,
    "read": lambda ta: ta.read(0),
    "slice": lambda ta: ta[:],
    "view": lambda ta: ta.view(0),
    "attrs": lambda ta: dict(ta.attrs),
    "wait": lambda ta: ta.wait(5),
    "verify": lambda ta: ta.verify(),
    "replace": lambda ta: ta.replace(0, [[0, 0, 0]] * 2),
    "flush": lambda ta: ta.flush(),
    "unpickle": lambda ta: pickle.loads(pickle.dumps(ta)),
}


@pytest.mark.parametrize("ending", ["delete", "replace", "delete and create"])
def test_handles_to_an_array_that_is_gone_raise(form, path, ending):
    ta = form.create(path).write(0, form.value(0))
    handles = [ta, tastore.open(path, "r+"), ta.grad("loss")]
    ta.read(0)
    if "delete" in ending:
        tastore.delete(path)
    if ending != "delete":
        form.create(path, if_exists="replace").write(0, form.value(4)).grad("loss")
    files = file_bytes(path.parent)
    for handle in handles:
        for use in USES.values():
            with pytest.raises(FileNotFoundError, match=r"deleted, moved or replaced|no array at"):
                use(handle)
        handle.close()
    assert file_bytes(path.parent) == files


def test_a_pickle_does_not_open_a_later_array_at_its_path(path):
    pickled = pickle.dumps(tastore.create(path, "int8"))
    tastore.create(path, "int8", if_exists="replace")
    with pytest.raises(FileNotFoundError, match="replaced"):
        pickle.loads(pickled)


def test_deleting_an_array_ends_a_wait_on_it(path):
    ta, started = tastore.create(path, "int8"), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(lambda: (started.set(), ta.wait(0, timeout=120)))
        started.wait()
        tastore.delete(path)
        with pytest.raises(FileNotFoundError):
            waiting.result()


def test_a_writer_does_not_follow_a_backup_that_is_put_in_its_arrays_place(path):
    ta = tastore.create(path, "int8").write(0, 1)
    tastore.open(path, "r+").flush()
    shutil.move(path, path.with_name("backup"))
    shutil.copytree(path.with_name("backup"), path)
    with pytest.raises(FileNotFoundError, match="moved or replaced"):
        ta.append(2)  # It would not lock out the writers of the copy.


def test_a_handle_to_a_folder_removed_by_hand_spares_the_next_array(form, path):
    old = form.create(path).write(0, form.value(0))
    shutil.rmtree(path)
    new = form.create(path).write(0, form.value(1))
    files = file_bytes(path)
    old.write(1, form.value(2))  # Into files that no longer have a name.
    for use in (old.flush, lambda: old.write(20_000, form.value(3)), lambda: old.attrs.update(a=1)):
        with pytest.raises(FileNotFoundError, match="deleted, moved or replaced"):
            use()
    assert file_bytes(path) == files
    assert_same(new[0], form.value(1))

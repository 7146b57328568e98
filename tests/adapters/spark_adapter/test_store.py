"""Stores, and the checkpoints in them."""

import uuid

import pytest

pytest.importorskip("pyspark", "4.1")

from commlib.spark.common.archive import DamagedArchiveError
from commlib.spark.common.checkpoints import FORMAT, Checkpoint, CheckpointManager
from commlib.spark.common.store import DBFSLocalStore, LocalStore, Store


def checkpoint(epochs):
    return Checkpoint("torch", epochs, 7, 2.0, [{"loss": 0.5}] * epochs, {"state": b"%d" % epochs})


@pytest.fixture(params=["{folder}/a [b]*", "file://{folder}", "memory://{name}"])
def store(request, tmp_path):
    return Store.create(request.param.format(folder=tmp_path, name=uuid.uuid4().hex))


def test_the_last_two_checkpoints_are_kept(store):
    run = CheckpointManager(store, "run")
    assert run.latest() is None
    run.check_writable()
    for epochs in range(1, 12):
        run.save(checkpoint(epochs))
    assert CheckpointManager(store, "run").latest() == checkpoint(11)
    assert CheckpointManager(store, "other").latest() is None
    files = store.fs.ls(store.get_checkpoint_path("run"), detail=False)
    assert sorted(path[-16:] for path in files) == ["epoch-000010.zip", "epoch-000011.zip"]


def test_a_truncated_checkpoint_falls_back_to_the_one_before(store):
    run = CheckpointManager(store, "run")
    run.save(checkpoint(1))
    store.write(
        f"{store.get_checkpoint_path('run')}/epoch-000002.zip", checkpoint(2).to_bytes()[:-9]
    )
    with pytest.warns(UserWarning, match="epoch-000002.zip .* incomplete"):
        assert run.latest() == checkpoint(1)
    run.save(checkpoint(2))
    assert run.latest() == checkpoint(2)


def test_every_truncation_and_changed_byte_is_detected():
    data = checkpoint(3).to_bytes()
    for at in range(len(data)):
        with pytest.raises(DamagedArchiveError):
            Checkpoint.from_bytes(data[:at], "it")
        try:
            read = Checkpoint.from_bytes(
                data[:at] + bytes([data[at] ^ 0x41]) + data[at + 1 :], "it"
            )
        except DamagedArchiveError:
            continue
        assert read == checkpoint(3)


def test_a_newer_checkpoint_is_refused_and_not_skipped(store):
    run = CheckpointManager(store, "run")
    run.save(checkpoint(1))
    newer = FORMAT._replace(version=FORMAT.version + 1).write({}, {})
    store.write(f"{store.get_checkpoint_path('run')}/epoch-000002.zip", newer)
    with pytest.raises(ValueError, match=r"epoch-000002.zip .* version 2.* upgrade commlib"):
        run.latest()


def test_credentials_are_neither_shown_nor_saved():
    for store in (
        Store.create("memory://me:hunter2@host/folder"),
        Store.create("memory://host/folder?signature=hunter2"),
        Store.create("memory://host/folder", storage_options={"token": "hunter2"}),
    ):
        assert repr(store) == "FilesystemStore('memory://host/folder')"
        assert store.public_arguments is None


def test_a_saved_store_means_the_same_folder_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = LocalStore("relative").public_arguments
    monkeypatch.chdir("/")
    assert Store.create(**arguments).get_run_path("a") == f"{tmp_path}/relative/runs/a"


def test_dbfs_is_reached_through_its_mount():
    assert DBFSLocalStore("dbfs:/me/work").get_runs_path() == "/dbfs/me/work/runs"


@pytest.mark.parametrize("run_id", ["", "..", "a/b"])
def test_a_run_stays_inside_the_store(tmp_path, run_id):
    with pytest.raises(ValueError, match="run_id"):
        LocalStore(tmp_path).get_run_path(run_id)

import getpass
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.core.files import atomic_write
from bench.records import locks
from bench.records.locks import Lock, LockLost, held_locks
from tests.support import environment


def test_one_of_many_workers_gets_a_lock(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        (winner,) = filter(None, pool.map(lambda _: Lock.take(tmp_path, "train"), range(32)))
    with winner:
        assert held_locks(tmp_path) == ["train"]
    assert Lock.take(tmp_path, "train")


def test_a_dead_worker_s_lock_blocks_nothing(tmp_path):
    code = "import sys, pathlib; from bench.records.locks import Lock; Lock.take(pathlib.Path(sys.argv[1]), 'train')"
    subprocess.run([sys.executable, "-c", code, tmp_path], env=environment(), check=True)
    assert (tmp_path / "train.1").exists()
    assert Lock.take(tmp_path, "train")


def test_a_lock_from_another_machine_holds_until_it_is_stale(tmp_path):
    theirs, file = Lock.take(tmp_path, "train"), tmp_path / "train.1"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"machine": "elsewhere"}))
    assert not Lock.take(tmp_path, "train")
    os.utime(file, (time.time() - locks.STALE_SECONDS - 1,) * 2)
    assert Lock.take(tmp_path, "train")
    with pytest.raises(LockLost):
        theirs.check()


def test_a_copy_of_a_live_lock_holds_nothing(tmp_path):
    with Lock.take(tmp_path / "original", "train"):
        shutil.copytree(tmp_path / "original", tmp_path / "copy")
        assert held_locks(tmp_path / "original") == ["train"]
        assert held_locks(tmp_path / "copy") == []


def test_a_restarted_job_takes_over_from_itself(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    Lock.take(tmp_path, "train")
    monkeypatch.setattr(locks, "_machine", lambda: "another node")
    assert not Lock.take(tmp_path, "train")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert Lock.take(tmp_path, "train")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "record"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"ne")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("record", "old")]


def test_records_are_anonymous(trained):
    run = trained["n-fgsm"]
    text = "".join(file.read_text() for file in run.path.rglob("*.json"))
    assert '"/' not in text
    assert not any(f'"{name}"' in text for name in (getpass.getuser(), socket.gethostname()))
    assert str(run.experiment_dir.parent) not in text

"""An SQLite database that is in use is neither sent in part nor replaced."""

import io
import sqlite3
from contextlib import closing

import pytest

from askmesh import AskmeshError, UsageError
from askmesh.cli.output_files import save_files
from askmesh.client.inputs import read_content, write_pack


def opened(path, mode):
    db = sqlite3.connect(path, isolation_level=None)
    db.executescript(f"PRAGMA journal_mode = {mode}; CREATE TABLE t (x); INSERT INTO t VALUES (1)")
    return closing(db)


def test_a_database_is_sent_only_with_its_log_and_replaced_only_once_it_is_closed(tmp_path):
    path, log = tmp_path / "d.db", tmp_path / "d.db-wal"
    with opened(path, "WAL") as db:
        for send in (lambda: read_content(path), lambda: write_pack(io.BytesIO(), {"d": path})):
            with pytest.raises(UsageError, match=r"has changes in d\.db-wal"):
                send()
        write_pack(io.BytesIO(), {"d": path, "d-wal": log})
        with pytest.raises(AskmeshError, match="is in use"):
            save_files({"other": b"", "d.db": b"new"}, tmp_path, force=True, job_id="a")
        assert db.execute("SELECT x FROM t").fetchall() == [(1,)]
    assert not (tmp_path / "other").exists()
    save_files({"d.db": b"new"}, tmp_path, force=True, job_id="a")
    assert path.read_bytes() == b"new"


@pytest.mark.parametrize("mode", ["PERSIST", "TRUNCATE"])
def test_a_journal_that_is_only_kept_is_in_nobodys_way(tmp_path, mode):
    with opened(tmp_path / "d.db", mode):
        assert (tmp_path / "d.db-journal").exists()
        assert read_content(tmp_path / "d.db").startswith(b"SQLite")


def test_a_link_to_a_database_in_use_is_not_sent_and_its_log_is_not_replaced(tmp_path):
    (tmp_path / "link").symlink_to("d.db")
    with opened(tmp_path / "d.db", "WAL"):
        with pytest.raises(UsageError, match="has changes"):
            read_content(tmp_path / "link")
        for name in ("d.db-wal", "d.db-shm"):
            with pytest.raises(AskmeshError, match="is in use"):
                save_files({name: b"new"}, tmp_path, force=True, job_id="a")


def test_no_new_database_is_put_beside_an_old_log_but_any_other_file_is(tmp_path):
    (tmp_path / "d-wal").write_bytes(b"old")
    with pytest.raises(AskmeshError, match="is in use"):
        save_files({"d": b"SQLite format 3\0"}, tmp_path, force=False, job_id="a")
    assert save_files({"d": b"text"}, tmp_path, force=False, job_id="a")

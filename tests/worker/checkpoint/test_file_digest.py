"""Weights are hashed once, and again whenever they change."""

import hashlib
import os

import pytest

from tokenway_worker.checkpoint import file_digest as module
from tokenway_worker.checkpoint.file_digest import file_digest


@pytest.fixture
def reads(tmp_path, monkeypatch):
    """The files that have been hashed."""
    hashed = []
    real = hashlib.file_digest

    def counted(file, name):
        hashed.append(file.name)
        return real(file, name)

    monkeypatch.setattr(hashlib, "file_digest", counted)
    monkeypatch.setattr(module, "_SETTLED_SECONDS", -1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return hashed


@pytest.fixture
def weights(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"old")
    return tmp_path / "model.safetensors"


def test_a_blob_that_links_on_to_xet_storage_is_not_read(tmp_path, weights, reads):
    blob = tmp_path / "blobs" / ("a" * 64)
    blob.parent.mkdir()
    blob.symlink_to(weights)
    (tmp_path / "link").symlink_to(f"blobs/{blob.name}")
    assert file_digest(tmp_path / "link") == blob.name
    assert reads == []


def test_a_local_file_is_read_once_until_it_changes(tmp_path, weights, reads):
    assert file_digest(weights) == file_digest(weights) == hashlib.sha256(b"old").hexdigest()
    assert len(reads) == 1
    before = weights.stat()
    while weights.stat().st_ctime_ns == before.st_ctime_ns:
        weights.write_bytes(b"new")
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))  # As cp -p does.
    assert file_digest(weights) == hashlib.sha256(b"new").hexdigest()


def test_a_file_that_was_just_written_is_not_remembered(weights, reads, monkeypatch):
    monkeypatch.setattr(module, "_SETTLED_SECONDS", 3600)
    assert file_digest(weights) == file_digest(weights)
    assert len(reads) == 2


@pytest.mark.parametrize("damage", ["cut short", "not text", "a folder"])
def test_a_damaged_note_costs_only_time(tmp_path, weights, reads, damage):
    expected = file_digest(weights)
    (note,) = (tmp_path / "cache/tokenway/digests").iterdir()
    if damage == "a folder":
        note.unlink()
        note.mkdir()
    else:
        note.write_bytes(note.read_bytes()[:-1] if damage == "cut short" else b"\xff")
    assert file_digest(weights) == expected
    assert len(reads) == 2

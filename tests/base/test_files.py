"""A write replaces only what was asked for, whatever the path names and whoever else is writing."""

import errno
import json
import os
import resource
import stat
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from tiny import make_head

from drafthead.base.files import atomic, open_safetensors, read_json, read_tensors, remove, write_json
from drafthead.heads import UserError, export_head, load_head
from drafthead.heads.formats.checkpoint import save_head


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.mark.parametrize(
    "spelling", ["work", "work/", "link", "work/.", "work/inner/..", "work/absent/..", "~/work", "."]
)
def test_a_file_never_replaces_a_folder(tmp_path, monkeypatch, spelling):
    (tmp_path / "work/inner").mkdir(parents=True)
    (tmp_path / "work/weights.bin").write_text("hours of work")
    (tmp_path / "link").symlink_to("work")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    before = listing(tmp_path)
    with pytest.raises(UserError, match="is a folder"):
        write_json(Path(spelling), {})
    assert listing(tmp_path) == before


def test_a_folder_never_replaces_a_file(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(UserError, match="is a file"):
        save_head(make_head(), tmp_path / "notes")
    assert (listing(tmp_path), (tmp_path / "notes").read_text()) == (["notes"], "mine")


def test_a_link_is_written_through_and_permissions_stay(tmp_path):
    (tmp_path / "real.json").touch(0o600)
    (tmp_path / "link.json").symlink_to("real.json")
    (tmp_path / "dangling.json").symlink_to("later/made.json")
    for name in ("link.json", "dangling.json"):
        write_json(tmp_path / name, {"a": 1})
        assert (tmp_path / name).is_symlink()
    assert read_json(tmp_path / "real.json") == read_json(tmp_path / "later/made.json") == {"a": 1}
    assert stat.S_IMODE((tmp_path / "real.json").stat().st_mode) == 0o600


def test_a_read_only_file_is_not_replaced(tmp_path):
    (tmp_path / "kept.json").touch(0o444)
    with pytest.raises(UserError, match="read-only"):
        write_json(tmp_path / "kept.json", {})
    assert (tmp_path / "kept.json").read_text() == ""


def test_removing_a_link_spares_what_it_points_to(tmp_path):
    (tmp_path / "work/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("work")
    remove(tmp_path / "link")
    assert listing(tmp_path) == ["work", "work/inner"]


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_json(tmp_path / "pipe", {"a": 1})
        assert json.load(reader) == {"a": 1}
    assert (tmp_path / "pipe").is_fifo()


def test_a_redirected_descriptor_keeps_what_it_holds(tmp_path):
    """This is what `--json /dev/stdout >> log` does."""
    (tmp_path / "log").write_text("earlier\n")
    with (tmp_path / "log").open("a") as log:
        (tmp_path / "stdout").symlink_to(f"/dev/fd/{log.fileno()}")
        write_json(tmp_path / "stdout", 1)
    assert (tmp_path / "log").read_text() == "earlier\n1\n"


def test_a_head_replaces_only_a_head(target, tmp_path):
    save_head(make_head(), tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    save_head(make_head("medusa"), tmp_path)
    assert load_head(tmp_path).config.head_type == "medusa"
    assert listing(tmp_path) == ["README.md", "config.json", "model.safetensors", "notes.txt"]
    (tmp_path / "config.json").write_bytes(Path(target, "config.json").read_bytes())
    with pytest.raises(UserError, match="not a head's"):
        save_head(make_head(), tmp_path)


@pytest.mark.parametrize("spelling", [".", "", "../empty", "../link", "absent/.."])
def test_an_export_fills_an_empty_folder_in_place(target, tmp_path, monkeypatch, spelling):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    monkeypatch.chdir(tmp_path / "empty")
    export_head(make_head(target=target), "vllm", spelling)
    assert sorted(os.listdir()) == ["README.md", "config.json", "model.safetensors"]
    with pytest.raises(UserError, match="already exists"):
        export_head(make_head(target=target), "vllm", spelling)


def test_overlapping_writers_each_write_a_whole_file(tmp_path):
    with atomic(tmp_path / "shard") as first:
        first.write_text("first")
        with atomic(tmp_path / "shard") as second:
            second.write_text("second")
        assert (tmp_path / "shard").read_text() == "second"
    assert (listing(tmp_path), (tmp_path / "shard").read_text()) == (["shard"], "first")


@contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_names_the_path_and_leaves_what_was_there(target, tmp_path):
    head = make_head(target=target)
    write_json(tmp_path / "report.json", {"a": 1})
    save_head(make_head("medusa"), tmp_path / "head")
    before = listing(tmp_path)
    with file_size_limit(30_000):
        with pytest.raises(OSError, match=r"report\.json") as raised:
            write_json(tmp_path / "report.json", "x" * 40_000)
        with pytest.raises(OSError, match="head could not be written"):
            save_head(head, tmp_path / "head")
        with pytest.raises(OSError, match="export could not be written"):
            export_head(head, "vllm", tmp_path / "export")
    assert raised.value.errno == errno.EFBIG
    assert listing(tmp_path) == before
    assert read_json(tmp_path / "report.json") == {"a": 1}
    assert load_head(tmp_path / "head").config.head_type == "medusa"


def test_safetensors_are_read_as_their_library_wrote_them(tmp_path):
    dtypes = (torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.uint32, torch.int8, torch.bool)
    tensors = {str(dtype): torch.arange(15).view(5, 3).to(dtype) for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 3)}
    save_file(tensors, path := tmp_path / "model.safetensors", {"format": "pt"})
    torch.testing.assert_close(read_tensors(path), tensors, atol=0, rtol=0)
    assert open_safetensors(path)["torch.int8"][3].read().tolist() == [9, 10, 11]
    whole = path.read_bytes()
    for damaged in (b"", whole[:30], whole[:-1], whole + b"0", bytes(len(whole)), whole.replace(b"[5,3]", b"[5,4]")):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match="truncated or damaged"):
            read_tensors(path)

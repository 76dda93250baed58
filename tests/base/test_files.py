import os

import pytest

from starreach import InputError
from starreach.base.files import check_replaceable, head, write_atomically


def is_note(path):
    return head(path).decode().startswith("note")


def test_a_write_that_fails_leaves_the_old_file_and_no_draft(tmp_path):
    def parts():
        yield b"half"
        raise KeyboardInterrupt

    (path := tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_atomically(path, parts())
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a", "old")]


def test_a_write_follows_a_link_and_keeps_permissions(tmp_path):
    (real := tmp_path / "real").write_text("old")
    real.chmod(0o640)
    (link := tmp_path / "link").symlink_to(real)
    write_atomically(link, "né\r\n")
    assert link.is_symlink()
    assert (real.read_bytes(), real.stat().st_mode & 0o777) == ("né\r\n".encode(), 0o640)


def test_an_error_names_the_file_and_not_its_draft(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent/a"):
        write_atomically(tmp_path / "absent" / "a", b"")


@pytest.mark.parametrize("content", [b"", b"note 1"])
def test_an_empty_file_or_an_earlier_output_may_be_replaced(tmp_path, content):
    (path := tmp_path / "a").write_bytes(content)
    check_replaceable(path, "a note", is_note, [None, 3, "absent"])
    assert path.read_bytes() == content


@pytest.mark.parametrize("content", [b"thesis", b"\xff\xfe"])
def test_a_file_of_another_kind_is_refused(tmp_path, content):
    (path := tmp_path / "a").write_bytes(content)
    with pytest.raises(InputError, match="exists and is not a note"):
        check_replaceable(path, "a note", is_note)


def test_an_input_is_refused_under_another_name(tmp_path):
    (path := tmp_path / "a").write_text("note")
    os.link(path, tmp_path / "b")
    with pytest.raises(InputError, match="is an input"):
        check_replaceable(tmp_path / "b", "a note", is_note, [path])

import os
import stat

import pytest

from analyzer.errors import AnalysisError
from analyzer.files.atomic import write_atomically

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and links")


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "old.md"
    path.write_text("old")
    return path


def test_text_is_utf8_with_its_own_line_ends(old):
    write_atomically(old, "é\r\n\n")
    assert old.read_bytes() == b"\xc3\xa9\r\n\n"
    write_atomically(str(old), b"\x00")
    assert old.read_bytes() == b"\x00"


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(28, "No space left on device"), AnalysisError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(old, monkeypatch, step, fault, raised):
    def fail(*args):
        raise fault

    monkeypatch.setattr(os, step, fail)
    with pytest.raises(raised, match="No space left" if raised is AnalysisError else None):
        write_atomically(old, "new")
    assert [(path, path.read_text()) for path in old.parent.iterdir()] == [(old, "old")]


@posix
def test_permissions_are_the_old_files_or_the_usual_ones(old):
    usual = old.stat().st_mode
    old.chmod(0o640)
    write_atomically(old, "new")
    write_atomically(old.with_name("new.md"), "new")
    assert (stat.S_IMODE(old.stat().st_mode), old.with_name("new.md").stat().st_mode) == (0o640, usual)


@posix
def test_a_link_is_followed(old):
    link = old.with_name("link.md")
    link.symlink_to(old.name)
    write_atomically(link, "new")
    assert link.is_symlink() and old.read_text() == "new"


def test_a_read_only_file_is_not_replaced(old, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *args: False)  # chmod would not stop a test that runs as root
    with pytest.raises(AnalysisError, match="read-only"):
        write_atomically(old, "new")
    assert old.read_text() == "old"


def test_the_home_directory(old, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(old.parent))
    write_atomically("~/old.md", "new")
    assert old.read_text() == "new"


def test_a_bad_place_is_named(tmp_path):
    with pytest.raises(AnalysisError, match=r"the directory '.*absent' does not exist"):
        write_atomically(tmp_path / "absent" / "a.md", "new")
    with pytest.raises(AnalysisError, match="cannot write"):
        write_atomically(tmp_path, "new")

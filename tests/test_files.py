import pytest

from metrix._util.files import replacing, write_atomically


def test_a_failed_write_leaves_the_last_good_file_and_no_draft(tmp_path):
    path = tmp_path / "a.txt"
    write_atomically(path, "güt")

    def fail_midway():
        with replacing(path) as draft:
            draft.write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail_midway()
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == "güt".encode()


def test_links_and_permissions_are_kept(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(mode=0o600)
    link.symlink_to(target)
    write_atomically(link, b"new")
    assert link.is_symlink()
    assert target.read_bytes() == b"new"
    assert target.stat().st_mode & 0o777 == 0o600


def test_a_path_that_cannot_be_a_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        write_atomically(tmp_path / "missing" / "a", "")
    with pytest.raises(FileExistsError, match="name a file"):
        write_atomically(tmp_path, "")

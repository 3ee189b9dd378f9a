"""The short temporary folder, and its removal after a kill."""

import tempfile

import pytest

from harness.util.leftovers import clear_host_leftovers, own_mark, short_folder


@pytest.fixture(autouse=True)
def _temporary(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("harness.util.leftovers.kill_marked", lambda _: 0)


def test_it_is_private_and_goes_with_its_read_only_parts(tmp_path):
    with short_folder() as folder:
        assert (folder.parent, len(folder.name), folder.lstat().st_mode) == (tmp_path, 6, 0o40700)
        (folder / "locked/inner").mkdir(parents=True)
        (folder / "locked").chmod(0)
        assert (clear_host_leftovers(), folder.exists()) == (0, True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("target", "is_removed"),
    [("habc12", True), ("precious", False), ("precious/habc12", False), ("hlink0", False)],
)
def test_an_abandoned_link_is_followed_only_to_a_short_folder(tmp_path, target, is_removed):
    for name in ("habc12", "precious/habc12"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "hlink0").symlink_to("precious")
    # The same process id, with another start time.
    (tmp_path / f"harness-{own_mark()}0-habc12").symlink_to(target)
    assert clear_host_leftovers() == 1
    assert (tmp_path / target).exists() != is_removed
    assert (tmp_path / "precious/habc12").exists()

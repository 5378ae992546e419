"""The kernel cache is a folder that only its user can write to."""

import os

import pytest

import voxtool
from voxtool.host import cache

PRIVATE = f"voxtool-{os.geteuid()}"
cache_folder = cache.cache_folder.__wrapped__


@pytest.fixture
def chosen(monkeypatch, tmp_path):
    """The folder in $VOXTOOL_CACHE_DIR, for a user who has no home."""
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file" / "cache"))
    monkeypatch.setenv("VOXTOOL_CACHE_DIR", str(tmp_path / "chosen"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path / "chosen"


def test_a_new_folder_is_private(chosen):
    assert cache_folder() == chosen
    assert chosen.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("mode", [0o775, 0o777, 0o1777], ids=oct)
def test_a_shared_folder_gets_a_private_one_inside(chosen, mode):
    chosen.mkdir()
    chosen.chmod(mode)
    assert cache_folder() == chosen / PRIVATE
    assert (chosen / PRIVATE).stat().st_mode & 0o777 == 0o700


def test_another_users_folder_is_not_used(chosen, monkeypatch, tmp_path):
    chosen.mkdir()
    if os.geteuid() == 0:
        os.chown(chosen, 12345, 12345)
    else:
        monkeypatch.setattr(cache, "is_ours", lambda status: not os.path.samestat(status, chosen.stat()))
    with pytest.warns(voxtool.VoxtoolWarning, match="Another user owns"):
        assert cache_folder() == tmp_path / PRIVATE
    assert not list(chosen.iterdir())


def test_without_a_usable_folder_the_cache_is_a_temporary_one_that_only_we_can_write(chosen, tmp_path):
    chosen.touch()
    assert cache_folder() == tmp_path / PRIVATE
    (tmp_path / PRIVATE).chmod(0o777)
    other = cache_folder()
    assert other != tmp_path / PRIVATE
    assert other.stat().st_mode & 0o777 == 0o700

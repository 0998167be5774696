"""Folders that are somebody else's, shared, too large for the server's memory, or broken."""

import ctypes
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from kvrelay.core.request import CachedTokens
from kvrelay.errors import ConfigError
from kvrelay.pool.stores.base import PageWrite, Read, StoreError, Write
from kvrelay.pool.stores.folder import FolderStore
from kvrelay.system.sizes import GIB, MIB
from tests.support.engines import BLOCK
from tests.support.models import random_prompt, reference_tokens
from tests.support.pages import stored_pages
from tests.support.waiting import eventually

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="other users and mounts need root")

FIRST, SECOND, OUTSIDER, GROUP = 61001, 61002, 61003, 61000
PAGE = ctypes.create_string_buffer(b"page" * 250, 1000)


def write(store, *keys):
    return store.write([PageWrite(key, "", ctypes.addressof(PAGE)) for key in keys], len(PAGE))


def holds(store, key):
    copy = ctypes.create_string_buffer(len(PAGE))
    is_read = store.contains([key]) == [True] and store.read([key], [ctypes.addressof(copy)], len(copy)) == [Read.DONE]
    return is_read and copy.raw == PAGE.raw


def make(path, mode, owner=-1, group=-1):
    path.mkdir(exist_ok=True)
    os.chown(path, owner, group)
    path.chmod(mode)
    return path


@contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


@contextmanager
def user(number, *groups):
    """With a group of the same number, and the strictest umask."""
    with ExitStack() as stack:
        stack.enter_context(umask(0o077))
        for get, put, value in ((os.getgroups, os.setgroups, groups), (os.getegid, os.setegid, number)):
            stack.callback(put, get())
            put(value)
        stack.callback(os.seteuid, 0)
        os.seteuid(number)
        yield


@pytest.fixture
def public():
    """A folder like /dev/shm, which other users can reach."""
    with tempfile.TemporaryDirectory() as folder:
        yield make(Path(folder), 0o1777)


@pytest.mark.parametrize("inner", ["", "kvrelay-v1", "kvrelay-v2"])
@pytest.mark.parametrize(
    ("mode", "owner", "reason"),
    [(0o777, -1, "other users can write to"), pytest.param(0o755, FIRST, "belongs to user 61001", marks=as_root)],
)
def test_a_folder_that_others_control_is_refused_and_left_as_it_is(
    llama, start_engine, tmp_path, inner, mode, owner, reason
):
    folder = make(tmp_path / inner, mode, owner)
    with pytest.raises(ConfigError, match=rf"{reason}.*folder_store\.shared"):
        start_engine(llama, pool=tmp_path)
    assert list(folder.iterdir()) == []


@as_root
def test_a_sticky_folder_of_roots_gives_a_private_pool_to_whoever_comes_first(public):
    with user(FIRST):
        assert write(FolderStore(public, None), "a") == [Write.DONE]
    with user(SECOND), pytest.raises(ConfigError, match="belongs to user 61001"):
        FolderStore(public, None)


@pytest.mark.parametrize("mask", [0o002, 0o022, 0o077])
def test_a_folder_whose_modes_came_from_the_umask_opens(tmp_path, mask):
    with umask(mask):
        (root := tmp_path / "pool/kvrelay-v1").mkdir(mode=0o700, parents=True)
        (root / "pages").mkdir()
        (root / "incoming").mkdir()
        (root / "pages/a").write_bytes(PAGE.raw)
        assert holds(FolderStore(tmp_path / "pool", None), "a")


def test_a_new_folder_is_private_under_any_umask(tmp_path):
    with umask(0):
        write(FolderStore(tmp_path / "pool", 10_000), "a")
    assert {entry.stat().st_mode & 0o077 for entry in tmp_path.rglob("*")} == {0}


@as_root
def test_a_folder_that_another_user_makes_in_place_of_ours_is_neither_read_nor_written(public):
    store = FolderStore(public / "pool", None)
    shutil.rmtree(public / "pool")
    with user(FIRST):
        write(FolderStore(public / "pool", None), "planted")
    for use in (lambda: store.contains(["planted"]), lambda: store.locate(["planted"]), lambda: write(store, "a")):
        with pytest.raises(StoreError, match="belongs to user 61001"):
            use()
    assert list(stored_pages(public / "pool")) == ["planted"]


@as_root
@pytest.mark.parametrize("mode", [0o770, 0o775, 0o2770, 0o777, 0o1777], ids=oct)
def test_users_who_share_a_folder_read_renew_and_evict_each_others_pages(public, mode):
    path = make(public / "pool", mode, 0, GROUP)
    groups = () if mode & 0o002 else (GROUP,)
    with user(FIRST, *groups):
        first = FolderStore(path, 4096, shared=True)
        assert [write(first, key) for key in "abc"] == [[Write.DONE]] * 3
    with user(SECOND, *groups):
        second = FolderStore(path, 4500, shared=True)
        assert holds(second, "a")
        assert write(second, *"de") == [Write.DONE] * 2
    with user(FIRST, *groups):
        assert [key for key in "abcde" if holds(first, key)] == list("acde")
    if groups:
        with user(OUTSIDER), pytest.raises(ConfigError, match="Permission denied"):
            FolderStore(path, None, shared=True)


@as_root
def test_a_private_pool_can_be_shared_later_and_stays_shared_after_a_reset(public):
    path = public / "pool"
    with user(FIRST, GROUP):
        write(FolderStore(path, 10_000), "a")
        first = FolderStore(make(path, 0o770, group=GROUP), 10_000, shared=True)
    with user(SECOND, GROUP):
        second = FolderStore(path, 10_000, shared=True)
        assert holds(second, "a")
    shutil.rmtree(path)
    with user(SECOND, GROUP):
        write(second, "b")
    with user(FIRST, GROUP):
        assert holds(first, "b") and write(first, "c") == [Write.DONE]


def test_servers_hit_in_an_open_folder_that_is_shared_on_purpose(llama, start_engine, tmp_path):
    settings = {"kv_connector_config": {"folder_store": {"path": make(tmp_path, 0o777), "shared": True}}}
    prompt = random_prompt(4 * BLOCK + 1)
    answers = [start_engine(llama, **settings).generate(prompt) for _ in range(2)]
    assert (answers[1].tokens, answers[1].cached) == (reference_tokens(llama, prompt), CachedTokens(pool=4 * BLOCK))


@as_root
@pytest.mark.parametrize(("used", "expected"), [(0, 64 * MIB), (216 * MIB, 20 * MIB)])
def test_the_default_size_on_tmpfs_fits_the_cgroup(mount, tmp_path, used, expected):
    mount("-t", "tmpfs", "-o", f"size={4 * GIB}", "none", tmp_path)
    mount("-t", "tmpfs", "none", "/sys/fs/cgroup")
    for version, names in (("", ("max", "current")), ("memory", ("limit_in_bytes", "usage_in_bytes"))):
        group = make(Path("/sys/fs/cgroup", version), 0o755)
        for name, value in zip((*names, "stat"), (256 * MIB, used, ""), strict=True):
            (group / f"memory.{name}").write_text(str(value))
    # In a process of its own, since /proc/self/mounts is that of a process's first thread.
    code = f"from {FolderStore.__module__} import *; print(FolderStore(Path({str(tmp_path)!r}), None).max_bytes)"
    assert int(subprocess.check_output([sys.executable, "-c", code])) == expected


@pytest.fixture(params=["a file", pytest.param("read-only", marks=as_root)])
def broken(request, tmp_path):
    """A folder, a context in which it takes no pages, and whether it can be read meanwhile."""
    path = make(tmp_path / "pool", 0o700)

    @contextmanager
    def as_a_file():
        path.rename(tmp_path / "aside")
        path.touch()
        yield
        path.unlink()

    @contextmanager
    def read_only():
        mount("--bind", "-o", "ro", path, path)
        yield
        mount("-o", "remount,bind,rw", path)

    if request.param == "a file":
        return path, as_a_file, False
    mount = request.getfixturevalue("mount")
    return path, read_only, True


def test_a_folder_that_takes_no_pages_is_degraded_until_it_is_mended(broken, llama, start_engine, caplog):
    path, breakage, is_readable = broken
    old, new, *others = (random_prompt(4 * BLOCK + 1, seed) for seed in range(5))
    a = start_engine(llama, pool=path)
    a.generate(old)
    a.engine.reset_cache()
    caplog.clear()
    with breakage():
        for prompt in others:
            assert a.generate(prompt).tokens == reference_tokens(llama, prompt)
        probes_end = a.worker.client.now() + 1.2
        while a.worker.client.now() < probes_end:
            assert (a.engine.stats().pool, a.metric("quarantined_bytes")) == ("degraded", 0)
            a.rest()
        assert a.generate(old).cached == CachedTokens(pool=4 * BLOCK * is_readable)
        (warning,) = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
        assert str(path) in warning and a.metric("pool_pages_saved_total") == 4

    eventually(lambda: a.engine.stats().pool == "ok")
    a.generate(new)
    a.engine.reset_cache()
    assert a.generate(new).cached == CachedTokens(pool=4 * BLOCK)

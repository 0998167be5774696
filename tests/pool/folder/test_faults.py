"""Writers that are frozen or killed at any line, a full file system, and files that are lost or damaged."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from itertools import count

import pytest

from kvrelay.core.eviction import Priority
from kvrelay.pool.memory import no_pinning
from kvrelay.pool.stores.base import Read, StoreError, Unwritable, Write
from kvrelay.pool.stores.folder import FolderStore, database, session
from kvrelay.system.sizes import GIB, MIB
from tests.pool.folder import stopping_process
from tests.pool.folder.test_access import as_root
from tests.support.folders import SIZE, check_accounts, data_bytes, held, make_version_1, names, query, write
from tests.support.pages import stored_pages
from tests.support.waiting import eventually

STRIDE = int(os.environ.get("FOLDER_FAULT_STRIDE", 11))
"""1 tries every line."""


@pytest.fixture
def frozen_users(in_memory):
    """Gives a new folder for each line, and once it is prepared, a call that ends the process frozen at that line."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    process = subprocess.Popen([sys.executable, "-m", stopping_process.__name__], **pipes)

    def each(prepare):
        for step in count(1, STRIDE):
            prepared = prepare(folder := in_memory / str(step))
            print(folder, step, file=process.stdin, flush=True)
            if not (child := int(process.stdout.readline())):
                assert step > 150 and process.stdout.readline() == "0\n"
                return

            def end(number, child=child):
                os.kill(child, number)
                assert int(process.stdout.readline()) == (0 if number == signal.SIGCONT else -number)

            yield folder, prepared, end
            shutil.rmtree(folder)

    with process:
        yield each
        os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGCONT], ids=["killed", "thawed"])
def test_a_process_that_stops_at_any_line_costs_no_load_and_leaves_no_litter(frozen_users, fate, monkeypatch):
    def prepare(folder):
        store = FolderStore(folder, 4 * SIZE)
        write(store, names("kept", 2), priority=Priority(100))
        write(store, names("old", 2))
        return store

    for folder, store, end in frozen_users(prepare):
        with monkeypatch.context() as patch:
            patch.setattr(session, "LOCK_SECONDS", 0.01)
            assert store.contains(names("kept", 2)) == [True, True]
            assert held(store, names("kept", 2)) == names("kept", 2)
            for key in names("meanwhile", 16):  # none may get a slot that the frozen one is about to write to
                try:
                    write(store, [key])
                except Unwritable:
                    break
        end(fate)

        pages = stored_pages(folder).values()
        assert all(held(store, [page.name], page.size) for page in pages)
        assert [write(store, [key]) for key in names("after", 16)] == [[Write.DONE]] * 16
        check_accounts(folder)
        assert query(folder, "SELECT * FROM claims") == []
        assert [(data_bytes(folder),)] == query(folder, "SELECT sum(size) FROM files")
        joiner = FolderStore(folder, None)
        assert len(list(folder.glob("*/members/*"))) == 2
        for each in (store, joiner):
            each.close(in_use=False)


def test_a_migration_that_is_killed_at_any_line_is_finished_by_the_next_start(frozen_users):
    small, large = names("small", 5), names("large", 3)

    def prepare(folder):
        make_version_1(folder, dict.fromkeys(small, 1000) | dict.fromkeys(large, 3000))
        (folder / "only-open").touch()

    for folder, _, end in frozen_users(prepare):
        end(signal.SIGKILL)
        store = FolderStore(folder, None)
        assert (held(store, small, 1000), held(store, large, 3000)) == (small, large)
        assert not (folder / "kvrelay-v1").exists()
        check_accounts(folder)
        store.close(in_use=False)


def fill_up(path):
    with path.open("wb", buffering=0) as file, suppress(OSError):
        while file.write(bytes(4096)):
            pass


@as_root
def test_a_file_system_that_is_full_for_another_reason_costs_one_page_for_each_saved(mount, tmp_path, open_store):
    mount("-t", "tmpfs", "-o", f"size={40 * MIB},mode=700", "none", tmp_path)
    store, old = open_store(GIB, tmp_path, pinner=no_pinning), names("old", 16)
    write(store, old, MIB)
    fill_up(tmp_path / "other")

    for key in names("new", 3):
        with suppress(Unwritable):  # the index's log cannot grow, and starts over
            write(store, [key], MIB)
        with suppress(Unwritable):
            write(store, [key], MIB)
        assert write(store, [key], MIB) == [Write.DONE]
    assert len(held(open_store(None, tmp_path), old, MIB)) >= 13

    (tmp_path / "other").unlink()
    assert write(store, names("later", 10), MIB) == [Write.DONE] * 10
    assert len(held(store, old, MIB)) >= 13
    check_accounts(tmp_path)


@as_root
def test_a_version_1_folder_opens_whole_on_a_file_system_with_little_room(mount, tmp_path, open_store):
    mount("-t", "tmpfs", "-o", f"size={64 * MIB},mode=700", "none", tmp_path)
    make_version_1(tmp_path, dict.fromkeys(old := names("old", 50), MIB))
    assert held(open_store(None, tmp_path), old, MIB) == old


@as_root
def test_a_server_starts_on_a_full_file_system_and_saves_once_there_is_room(mount, tmp_path, open_store):
    mount("-t", "tmpfs", "-o", f"size={4 * MIB},mode=700", "none", tmp_path)
    make_version_1(tmp_path, {"old": SIZE})
    fill_up(tmp_path / "other")
    store = open_store(None, tmp_path)
    with pytest.raises(Unwritable, match="full"):
        write(store, ["page"])

    (tmp_path / "other").unlink()
    assert write(store, ["page"]) == [Write.DONE]
    assert held(open_store(None, tmp_path), ["old", "page"]) == ["old", "page"]


@as_root
def test_a_read_only_mount_serves_pages_after_every_writer_has_left(mount, in_memory):
    code = "import sys; from tests.pool.folder.stopping_process import *; use(Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", code, in_memory], check=True)
    mount("--bind", "-o", "ro", in_memory, in_memory)
    store = FolderStore(in_memory, None, pinner=no_pinning)
    try:
        assert store.contains(["first-0"]) == [True] and held(store, ["first-0"])
    finally:
        store.close(in_use=False)
        subprocess.run(["umount", "--lazy", in_memory], check=True)


@as_root
def test_containers_that_share_only_the_folder_share_its_pages(open_store, in_memory):
    store = open_store()
    write(store, ["outside"])
    code = (
        "import sys; from tests.pool.folder.stopping_process import *; from tests.support.folders import held; "
        "store = FolderStore(Path(sys.argv[1]), None); assert held(store, ['outside']); write(store, ['inside'])"
    )
    apart = ["unshare", "--pid", "--fork", "--net", "--ipc", "--mount-proc"]
    if subprocess.run([*apart, "true"]).returncode:
        pytest.skip("needs namespaces")
    subprocess.run([*apart, sys.executable, "-c", code, in_memory], check=True)
    assert held(store, ["inside"])


def test_a_frozen_reader_cannot_make_the_log_grow_without_bound(open_store, in_memory, monkeypatch):
    monkeypatch.setattr(database, "_MAX_LOG_BYTES", MIB)
    store = open_store()
    with closing(sqlite3.connect(in_memory / "kvrelay-v2/index.db")) as frozen:
        frozen.executescript("BEGIN; SELECT * FROM pool")
        with pytest.raises(Unwritable, match="stuck in reading"):
            for key in names("page", 1000):
                write(store, [key])
        assert held(store, ["page-0"])
    assert write(store, ["later"]) == [Write.DONE]


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 0)], ids=["deleted", "truncated"])
def test_a_file_that_is_lost_gives_misses_and_no_crash(open_store, in_memory, harm):
    store = open_store(pinner=no_pinning)
    write(store, ["page"])
    eventually(lambda: store.locate(["page"])[0].address)
    harm(stored_pages(in_memory)["page"].path)

    assert store.locate(["page"])[0].address is None
    assert store.read(["page"], [0], SIZE) in ([Read.MISSING], [Read.WRONG_SIZE])
    store.remove(["page"])
    write(store, ["page"])
    assert write(store, ["page"]) == [Write.DONE] and held(store, ["page"])
    check_accounts(in_memory)


@pytest.mark.parametrize("harm", ["deleted", "overwritten"])
def test_an_index_that_is_lost_resets_the_pool_and_frees_its_files(in_memory, open_store, harm):
    code = "import sys; from tests.pool.folder.stopping_process import *; use(Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", code, in_memory], check=True)
    query(in_memory, "PRAGMA wal_checkpoint(TRUNCATE)")
    index = in_memory / "kvrelay-v2/index.db"
    index.unlink() if harm == "deleted" else index.write_bytes(b"x" * 8192)

    store = open_store(4 * SIZE)
    with suppress(StoreError):
        assert store.contains(["first-0"]) == [False]
    assert write(store, ["page"]) == [Write.DONE] and held(store, ["page"])
    assert data_bytes(in_memory) == 4 * SIZE

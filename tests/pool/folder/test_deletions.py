"""A save that is under way when its salt is deleted."""

import gc
import time

import psutil

from kvrelay.pool.stores.base import Write
from kvrelay.pool.stores.folder.admin import FolderAdmin
from kvrelay.pool.stores.folder.files import Files
from tests.support.folders import check_accounts, content, held, write


def test_only_requests_that_began_after_the_deletion_are_saved(open_store, in_memory):
    store, began = open_store(), time.monotonic()
    FolderAdmin(in_memory).delete_tenant("t")
    assert write(store, ["late"], tenant="t", begun_at=began) == [Write.DECLINED]
    write(store, ["other"], tenant="u", begun_at=began)
    write(store, ["new"], tenant="t")
    assert held(store, ["late", "other", "new"]) == ["other", "new"]


def test_a_call_leaves_no_file_open_for_the_collector(open_store, in_memory):
    write(open_store(), ["page"])

    def open_after_a_call():
        FolderAdmin(in_memory).pin("name", ["page"], 60, 1 << 30)
        return sum(str(in_memory) in file.path for file in psutil.Process().open_files())

    gc.disable()
    try:
        counts = [open_after_a_call() for _ in range(20)]
    finally:
        gc.enable()
    assert counts[-1] <= counts[0]


def test_a_page_that_is_being_written_is_erased(open_store, in_memory, monkeypatch):
    store, write_files = open_store(), Files.write

    def write_after_deletion(*arguments):
        monkeypatch.undo()
        FolderAdmin(in_memory).delete_tenant("t")
        write_files(*arguments)

    monkeypatch.setattr(Files, "write", write_after_deletion)
    write(store, ["page"], tenant="t")
    [file] = in_memory.glob("*/data/*")
    assert held(store, ["page"]) == [] and content("page")[:64] not in file.read_bytes()
    check_accounts(in_memory)

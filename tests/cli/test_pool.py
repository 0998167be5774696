"""`kvrelay pool`, on pools that real engines have filled."""

import json

import pytest
from typer.testing import CliRunner

from kvrelay.cli.main import app
from kvrelay.errors import ConfigError, KvRelayError
from tests.support.engines import BLOCK
from tests.support.folders import check_accounts, make_version_1
from tests.support.models import random_prompt
from tests.support.pages import stored_pages

PROMPT = random_prompt(4 * BLOCK + 1, 0)


@pytest.fixture(autouse=True)
def own_logging(monkeypatch):
    monkeypatch.setattr("kvrelay.cli.main.configure_logging", lambda: None)


def run(*arguments, exit_code=0):
    result = CliRunner().invoke(app, ["pool", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def pool_hit(engine, salt):
    engine.engine.reset_cache()
    return engine.generate(PROMPT, max_tokens=1, cache_salt=salt).cached.pool


def test_a_pool_is_listed_verified_and_emptied(pool, gemma, start_engine):
    engine, name = start_engine(gemma, **pool), pool["pool"]
    assert [pool_hit(engine, "a"), pool_hit(engine, "a")] == [0, 4 * BLOCK]
    status = run("status", name, "--json")
    assert (status["pages"], status["members"], [model["pages"] for model in status["models"]]) == (12, 1, [4, 4, 4])
    assert status["used_bytes"] >= 12 * engine.worker.context.spec.page_bytes
    assert status["salts"] == 1
    assert status["models"][0]["key_prefix"] in run("status", name)
    assert run("verify", name, "--json") == {"checked_pages": 12, "damaged_keys": []}
    assert pool_hit(engine, "b") == 0
    assert run("delete", name, "--salt", "a", "--json")["deleted_pages"] == 12
    assert [pool_hit(engine, salt) for salt in "aba"] == [0, 4 * BLOCK, 4 * BLOCK]
    assert run("delete", name, "--all", "--json")["deleted_pages"] == 24
    assert [pool_hit(engine, "a"), pool_hit(engine, "a")] == [0, 4 * BLOCK]


def test_a_damaged_page_is_named(llama, start_engine, tmp_path):
    pool_hit(start_engine(llama, pool=tmp_path), None)
    page = min(stored_pages(tmp_path).items())[1]
    page.write_bytes(b"\x01\x02\x03\x04" + page.read_bytes()[4:])
    assert run("verify", tmp_path, "--json", exit_code=1) == {"checked_pages": 4, "damaged_keys": [page.name]}


def test_deleting_a_salt_erases_its_bytes_and_leaves_the_others(llama, start_engine, tmp_path):
    engine = start_engine(llama, pool=tmp_path)
    engine.generate(random_prompt(4 * BLOCK + 1, 1), max_tokens=1, cache_salt="a")
    pages = list(stored_pages(tmp_path).values())
    contents = [page.read_bytes()[:256] for page in pages]
    assert [pool_hit(engine, salt) for salt in ("b", None)] == [0, 0]
    pages[0].unlink()  # as if evicted, which leaves its bytes

    def left():
        data = b"".join(file.read_bytes() for file in tmp_path.glob("*/data/*"))
        return sum(content in data for content in contents)

    assert left() == 4
    result = run("delete", tmp_path, "--salt", "a", "--json")
    assert (result["deleted_pages"], left()) == (3, 0)
    assert result["notes"][0].startswith("4 pages have no salt on record")
    assert [pool_hit(engine, salt) for salt in ("b", None)] == [4 * BLOCK] * 2
    check_accounts(tmp_path)


@pytest.mark.parametrize("flags", [[], ["--salt", ""], ["--salt", "a", "--all"]])
def test_a_deletion_must_say_what_to_delete(flags, tmp_path):
    assert "--salt" in run("delete", tmp_path, *flags, exit_code=2)


def test_a_folder_with_no_pool_is_refused_and_left_alone(tmp_path):
    for command in (["status"], ["verify"], ["delete", "--all"]):
        with pytest.raises(ConfigError, match="holds no pool"):
            run(*command, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_folder_that_others_can_write_to_needs_shared(llama, start_engine, tmp_path):
    pool_hit(start_engine(llama, pool=tmp_path), None)
    (tmp_path / "kvrelay-v2").chmod(0o777)
    for command in (["status"], ["verify"], ["delete", "--all"]):
        with pytest.raises(KvRelayError, match="other users can write to"):
            run(*command, tmp_path)
    assert run("delete", tmp_path, "--all", "--shared", "--json")["deleted_pages"] == 4


def test_a_version_1_folder_is_named_and_can_be_emptied(tmp_path):
    make_version_1(tmp_path, {"a": 100, "b": 100})
    with pytest.raises(ConfigError, match="which the next server to start moves"):
        run("delete", tmp_path, "--salt", "a")
    assert run("delete", tmp_path, "--all", "--json")["deleted_pages"] == 2
    assert list(tmp_path.iterdir()) == []

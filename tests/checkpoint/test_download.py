"""Fetching a model, from a stand-in for the hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

COMMIT, UNMIRRORED_COMMIT, OLD_COMMIT = "c" * 40, "d" * 40, "e" * 40
OLD_REVISIONS, OLD_FILES = {"v1", OLD_COMMIT}, {"old.txt": b"since removed"}
WEIGHTS = bytes(3 << 20)


def as_file(**values):
    return json.dumps(values).encode()


def index_of(*files):
    return as_file(weight_map={f"tensor{number}": file for number, file in enumerate(files)})


LLAMA = {"config.json": as_file(model_type="llama")}
WHOLE = LLAMA | {"model.safetensors": WEIGHTS}
REFUSED = {
    "architecture": {"config.json": as_file(model_type="deepseek_v32")},
    "RoPE type dynamic": {"config.json": as_file(model_type="llama", rope_scaling={"type": "dynamic", "factor": 2})},
    "hf_quant_config.json": {"hf_quant_config.json": as_file(quantization={"quant_algo": "NVFP4"})},
    "PEFT adapter": {"adapter_config.json": as_file(peft_type="LORA"), "adapter_model.safetensors": b"lora"},
}
REPOSITORIES = {
    "both": WHOLE | {"pytorch_model.bin": b"old", "onnx/a.json": b"[]"},
    "old": LLAMA | {"pytorch_model.bin": b"old"},
    "mirrored": LLAMA | {"model.safetensors": b"new"},
    "unlisted": LLAMA | {"model.safetensors": b"new"},
    "indexed": {
        **LLAMA,
        "model.safetensors.index.json": index_of("model-1.safetensors", "mtp.safetensors", "more/[2].safetensors"),
        **{name: name.encode() for name in ("model-1.safetensors", "mtp.safetensors", "more/[2].safetensors")},
        **{name: name.encode() for name in ("model-old.safetensors", "consolidated.safetensors")},
    },
    **{f"refused{number}": WHOLE | files for number, files in enumerate(REFUSED.values())},
}
# The hub's client reads its address as it is imported, so this needs a process of its own.
SCRIPT = """
import logging, sys
from kvrelay.checkpoint import download, files
logging.basicConfig(format="%(message)s")
logging.getLogger("kvrelay").setLevel("INFO")
download.LOG_EVERY_S = 0
folder = getattr(files, sys.argv[2])(sys.argv[1], *sys.argv[3:])
print(*sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()))
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_head()

    def do_GET(self):
        self.wfile.write(self.send_head())

    def send_head(self):
        path = urlsplit(self.path).path.removeprefix("/api/models").split("/")[2:]
        is_old = bool(OLD_REVISIONS.intersection(path))
        body = self.find(path, is_old)
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", OLD_COMMIT if is_old else COMMIT)
        self.send_header("ETag", digest(body or b""))
        self.send_header("Content-Length", len(body or b""))
        self.end_headers()
        return body or b""

    def find(self, path, is_old):
        if not path or path[0] not in REPOSITORIES or "no-such-tag" in path:
            return None
        files = REPOSITORIES[path[0]] | (OLD_FILES if is_old else {})
        match path[1:]:
            case ["resolve", _, *name]:
                return files[unquote("/".join(name))]
            case ["tree", commit, *_] if commit == UNMIRRORED_COMMIT or path[0] == "unlisted":
                return None
            case ["tree", *_]:
                tree = [
                    {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                    for name, data in files.items()
                ]
                return json.dumps(tree).encode()
        newest = OLD_COMMIT if is_old else UNMIRRORED_COMMIT if path[0] == "mirrored" else COMMIT
        return json.dumps({"id": path[0], "sha": newest, "siblings": [{"rfilename": name} for name in files]}).encode()

    def log_message(self, *arguments):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def resolve(tmp_path):
    def resolve(name, function="resolve_model", *arguments, **variables):
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        ours = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-c", SCRIPT, name, function, *arguments]
        return subprocess.run(command, env=inherited | ours | variables, capture_output=True, text=True, timeout=120)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield resolve
        hub.shutdown()


def test_a_download_is_logged_and_a_cached_model_is_silent(resolve):
    first = resolve("test/both")
    assert first.stdout == "config.json model.safetensors\n", first.stderr
    lines = first.stderr.splitlines()
    assert lines[0] == "downloading 3MiB of test/both"
    assert lines[-2] == "downloaded 3MiB of 3MiB (100%)"
    assert all(line.startswith("download") for line in lines)

    for variables in ({}, {"HF_HUB_OFFLINE": "1"}):
        again = resolve("test/both", **variables)
        assert (again.stdout, again.stderr) == (first.stdout, "")


def test_a_revision_is_fetched_and_remembered_apart_from_the_newest(resolve):
    for variables in ({}, {"HF_HUB_OFFLINE": "1"}):
        assert "old.txt" in resolve("test/both", "resolve_model", "v1", **variables).stdout
        assert resolve("test/both", **variables).stdout == "config.json model.safetensors\n"
    refusal = resolve("test/both", "resolve_model", "no-such-tag").stderr.splitlines()[-1]
    assert "did not give it" in refusal


def test_a_heads_pickle_is_taken_only_where_there_is_nothing_else(resolve):
    assert resolve("test/old", "resolve_head").stdout == "config.json pytorch_model.bin\n"
    assert resolve("test/both", "resolve_head").stdout == "config.json model.safetensors\n"


@pytest.mark.parametrize("function", ["resolve_model", "resolve_head"])
def test_the_weights_are_those_that_the_index_names(function, resolve):
    names = "config.json model-1.safetensors model.safetensors.index.json more/[2].safetensors mtp.safetensors"
    assert resolve("test/indexed", function).stdout.split() == names.split()


@pytest.mark.parametrize(("number", "words"), list(enumerate(REFUSED)))
def test_a_refusal_comes_before_the_weights(number, words, resolve, tmp_path):
    errors = resolve(f"test/refused{number}").stderr
    assert not list(tmp_path.rglob("*.safetensors"))
    assert words in errors.splitlines()[-1]


def test_a_mirror_that_names_a_newer_commit_than_it_has_gives_the_one_that_it_has(resolve):
    for variables in ({}, {"HF_HUB_OFFLINE": "1"}):
        assert resolve("test/mirrored", **variables).stdout == "config.json model.safetensors\n"


@pytest.mark.parametrize("name", ["test/unknown", "test/unlisted"])
def test_a_model_that_cannot_be_had_gives_the_hubs_reason(resolve, name):
    reason = resolve(name).stderr.splitlines()[-1]
    assert f"model '{name}' is not a folder, and the hub did not give it" in reason
    assert "404" in reason

"""Requests made from the OpenAPI document, valid and not, never get a 5xx or a reply that it does not describe."""

import subprocess
import sys

import httpx

CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"


def test_the_document_lists_the_routes_and_their_fields(agent):
    document = httpx.get(f"{agent.url}/openapi.json").json()
    body = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]["application/json"]
    schema = document["components"]["schemas"][body["schema"]["$ref"].rpartition("/")[2]]
    assert schema["properties"].keys() >= {"messages", "tools", "response_format", "cache_salt", "n"}
    posts = {path for path, operations in document["paths"].items() if "requestBody" in operations.get("post", {})}
    assert posts == {path for path, operations in document["paths"].items() if "post" in operations} - {
        "/reset_prefix_cache"
    }


def test_schemathesis_finds_nothing(agent, tmp_path):
    options = [
        "--checks",
        CHECKS,
        "--phases",
        "fuzzing",
        "--max-examples",
        "10",
        "--seed",
        "1",
        "--request-timeout",
        "120",
    ]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{agent.url}/openapi.json", *options]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "Traceback" not in agent.process.log_file.read_text()

"""Runs the programs that `make test-deploy` installs."""

import json
import subprocess
from pathlib import Path

import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART, ALERTS = DEPLOY / "helm/kvrelay", DEPLOY / "prometheus/alerts.yaml"
REQUIRED = {"image": "kvrelay:test", "model": "some/model", "apiKeySecret": "key"}


def run(*command, stdin=None):
    return subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True, timeout=200)


def output_of(*command, stdin=None):
    result = run(*command, stdin=stdin)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def helm(*command, **values):
    return run("helm", *command, CHART, "--values", "-", stdin=json.dumps(REQUIRED | values))


def render(**values):
    """The objects of a release named `llm`, by their kind and name."""
    result = helm("template", "llm", "--kube-version", "1.30.0", **values)
    assert result.returncode == 0, result.stderr
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(result.stdout) if each}


def pod(objects, component):
    return objects["Deployment", f"llm-{component}"]["spec"]["template"]


def settings_text(objects):
    return objects["ConfigMap", "llm-server"]["data"]["settings.json"]

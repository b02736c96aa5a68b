"""The deployment files, parsed as Compose and Kubernetes parse them."""

import json
import os
import shutil
import subprocess

import yaml

from tests.support.prerequisites import REPOSITORY_ROOT, require_programs

DEPLOY_DIRECTORY = REPOSITORY_ROOT / "deploy"
SECRETS = {"CLICKHOUSE_PASSWORD": "dummy-password", "TOKENBOOK_TOKEN": "dummy-admin-token"}


def run_compose_config(variables):
    """Run `docker compose config`, which needs no Docker engine."""
    has_plugin = (
        shutil.which("docker") and not subprocess.run(["docker", "compose", "version"], capture_output=True).returncode
    )
    if not has_plugin:
        require_programs("docker-compose")
    command = ["docker", "compose"] if has_plugin else ["docker-compose"]
    command += ["--env-file", os.devnull, "--file", DEPLOY_DIRECTORY / "compose.yaml", "config", "--format", "json"]
    environment = {name: value for name, value in os.environ.items() if name not in SECRETS}
    return subprocess.run(command, env=environment | variables, capture_output=True, text=True)


def load_compose_services():
    result = run_compose_config(SECRETS)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["services"]


def load_manifests():
    files = sorted((DEPLOY_DIRECTORY / "kubernetes").glob("*.yaml"))
    return [document for file in files for document in yaml.safe_load_all(file.read_text())]


def load_pod_templates():
    workloads = [manifest for manifest in load_manifests() if "template" in manifest["spec"]]
    return {workload["metadata"]["name"]: workload["spec"]["template"] for workload in workloads}


def load_containers():
    specs = [pod["spec"] for pod in load_pod_templates().values()]
    containers = [container for spec in specs for container in spec["containers"] + spec.get("initContainers", [])]
    return {container["name"]: container for container in containers}

import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.deploy.files import (
    DEPLOY_DIRECTORY,
    SECRETS,
    load_compose_services,
    load_manifests,
    load_pod_templates,
    run_compose_config,
)
from tests.support.clickhouse_versions import OLDER_VERSIONS
from tests.support.prerequisites import REPOSITORY_ROOT

PROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
PACKAGE_PATHS = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
DOCKERFILE = (DEPLOY_DIRECTORY / "Dockerfile").read_text()


@pytest.mark.parametrize("missing", SECRETS)
def test_compose_has_no_default_secret(missing):
    result = run_compose_config(SECRETS | {missing: ""})
    assert result.returncode != 0
    assert missing in result.stderr


def test_compose_publishes_ports_on_loopback_only():
    ports = [port for service in load_compose_services().values() for port in service.get("ports", [])]
    assert {(port["host_ip"], port["target"]) for port in ports} == {("127.0.0.1", port) for port in (8710, 8712, 9092)}


def test_compose_pins_a_clickhouse_in_the_tested_range_with_access_management():
    service = yaml.safe_load((DEPLOY_DIRECTORY / "compose.yaml").read_text())["services"]["clickhouse"]
    pinned_version = Version(service["image"].partition(":")[2])
    assert Version(OLDER_VERSIONS[0]) <= pinned_version <= Version(metadata.version("chdb-core"))
    assert service["environment"]["CLICKHOUSE_DEFAULT_ACCESS_MANAGEMENT"] == 1


def test_the_manifests_match_the_schemas():
    kinds = [kubernetes_validate.validate(manifest, "1.33", strict=True) for manifest in load_manifests()]
    assert len(kinds) == 7


def test_pods_are_not_root_and_their_names_resolve():
    workloads = [manifest["spec"] for manifest in load_manifests() if "template" in manifest["spec"]]
    for workload in workloads:
        spec = workload["template"]["spec"]
        volumes = spec.get("volumes") or [claim["metadata"] for claim in workload["volumeClaimTemplates"]]
        assert spec["securityContext"]["runAsNonRoot"]
        for container in spec["containers"] + spec.get("initContainers", []):
            mount_names = {mount["name"] for mount in container["volumeMounts"]}
            assert mount_names == {volume["name"] for volume in volumes}
    services = [manifest for manifest in load_manifests() if manifest["kind"] == "Service"]
    assert len(services) == 2
    for service in services:
        assert service["spec"]["selector"] == load_pod_templates()[service["metadata"]["name"]]["metadata"]["labels"]


def test_kustomization_has_this_release_and_every_manifest_except_the_example():
    kustomization = yaml.safe_load((DEPLOY_DIRECTORY / "kustomization.yaml").read_text())
    files = {file for file in (DEPLOY_DIRECTORY / "kubernetes").iterdir() if ".example." not in file.name}
    assert {DEPLOY_DIRECTORY / name for name in kustomization["resources"]} == files
    assert kustomization["images"][0]["newTag"] == PROJECT["project"]["version"]


def test_the_build_context_is_complete_and_the_image_runs_as_the_pods_user():
    context_paths = set(re.findall(r"^!(.*)", (REPOSITORY_ROOT / ".dockerignore").read_text(), re.M))
    package_directories = {path.split("/")[0] for path in PACKAGE_PATHS}
    assert context_paths >= package_directories | {
        "pyproject.toml",
        PROJECT["project"]["readme"],
        *re.findall(r"--constraint (\S+)", DOCKERFILE),
    }
    assert all((REPOSITORY_ROOT / name).exists() for name in context_paths)
    users = {pod["spec"]["securityContext"]["runAsUser"] for pod in load_pod_templates().values()}
    assert users == {int(re.search(r"^USER (\d+)", DOCKERFILE, re.M)[1])} != {0}


def test_the_image_has_the_python_version_of_the_project():
    version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    base_images = re.findall(r"^FROM (\S+)", DOCKERFILE, re.M)
    # The virtual environment links to the build stage's interpreter, so both stages need the same image.
    [base_image] = set(base_images)
    assert base_image.startswith(f"python:{version}-")
    assert PROJECT["project"]["requires-python"] == f">={version}"


def resolve_requirements(lines, extras=(), resolved=None):
    """Return the (distribution, extra) pairs that the requirement `lines` install, transitively."""
    resolved = set() if resolved is None else resolved
    for requirement in map(Requirement, lines):
        marker = requirement.marker
        if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            new_pairs = {(canonicalize_name(requirement.name), extra) for extra in ("", *requirement.extras)} - resolved
            resolved |= new_pairs
            if new_pairs:
                resolve_requirements(metadata.requires(requirement.name) or [], requirement.extras, resolved)
    return resolved


@pytest.mark.slow
def test_the_roles_import_with_only_what_the_image_installs(tmp_path):
    project = PROJECT["project"]
    extras = re.search(r"\.whl\)\[(.*?)\]", DOCKERFILE)[1].split(",")
    requirements = [line for extra in extras for line in project["optional-dependencies"][extra]]
    for name in {name for name, _ in resolve_requirements(project["dependencies"] + requirements)}:
        installed = metadata.distribution(name)
        # `google` and `opentelemetry` are namespaces, which other distributions add to.
        prefixes = {file.parts[: 2 if file.parts[0] in ("google", "opentelemetry") else 1] for file in installed.files}
        for path in {Path(*prefix) for prefix in prefixes if prefix[0] != ".."}:
            if not (tmp_path / path).exists():
                (tmp_path / path).parent.mkdir(exist_ok=True)
                (tmp_path / path).symlink_to(installed.locate_file(path))
    source_directories = [(REPOSITORY_ROOT / package).parent for package in PACKAGE_PATHS]
    program = "from tokenbook_console.cli.main import build_app; build_app();"
    program += "import tokenbook_stream.worker, tokenbook_console.local.stack"
    program += ", tokenbook.gateway.server, brotli, uvloop"
    program += ", aws_msk_iam_sasl_signer.MSKAuthTokenProvider"
    paths = ":".join(map(str, [tmp_path, *source_directories]))
    subprocess.run([sys.executable, "-S", "-c", program], env={"PYTHONPATH": paths}, check=True)

"""The manifests against the API's schemas, and their commands outside any container."""

import sys

import httpx
import kubernetes_validate
import pytest
import yaml

from checkpoints import Run, files_of
from system.deployment.containers import ENTRYPOINT, IMAGE_ENV, Container, Network
from system.deployment.scratch import CHECKOUT, DEPLOY, Processes, run

FOLDER = DEPLOY / "kubernetes"
OBJECTS = [
    each
    for name in yaml.safe_load((FOLDER / "kustomization.yaml").read_text())["resources"]
    for each in yaml.safe_load_all((FOLDER / name).read_text())
]
PODS = {
    each["metadata"]["name"]: each["spec"]["template"]["spec"]
    for each in OBJECTS
    if "template" in each["spec"]
}
# The mock has no switch for its routes, and would start from a folder that is not there.
VLLM = f"""#!/bin/sh
test "$VLLM_SERVER_DEV_MODE" = 1 && test -d "$2" || exit 1
port=$(echo "$*" | sed -E 's/.*--port ([0-9]+).*/\\1/')
exec "{sys.executable}" "{CHECKOUT}/tests/daemon/engines/mocks.py" vllm "$2" "$port"
"""


def spec_of(pod, name):
    return next(
        c for c in PODS[pod]["initContainers"] + PODS[pod]["containers"] if c["name"] == name
    )


@pytest.mark.parametrize("release", ["1.29", "1.37"])
def test_the_manifests_fit_the_schemas(release):
    for each in OBJECTS:
        kubernetes_validate.validate(each, release, strict=True)


def test_the_engine_shares_only_the_weights_and_cannot_write_them():
    sidecar = {mount["name"] for mount in spec_of("inference", "pulsenet")["volumeMounts"]}
    shared = [m for m in spec_of("inference", "vllm")["volumeMounts"] if m["name"] in sidecar]
    assert shared == [{"name": "weights", "mountPath": "/weights", "readOnly": True}]


def test_a_pod_is_ready_once_its_mock_engine_serves_the_trainers_weights(tmp_path):
    def container(pod, name):
        spec = spec_of(pod, name)
        mounts = {m["mountPath"]: tmp_path / pod / m["name"] for m in spec["volumeMounts"]}
        env = {each["name"]: each["value"] for each in spec.get("env", ())}
        inside = Container(network, pod, mounts, IMAGE_ENV | env if name == "pulsenet" else env)
        inside.env["PATH"] = f"{tmp_path}:{inside.env['PATH']}"
        return inside

    def start(pod, name):
        spec, inside = spec_of(pod, name), container(pod, name)
        command = inside.command(*spec.get("command", ENTRYPOINT), *spec["args"])
        processes.start(f"{pod}-{name}", command, env=inside.env)

    def passes(pod, name, kind):
        spec = spec_of(pod, name)
        probe = spec[f"{kind}Probe"]["httpGet"]
        (number,) = (p["containerPort"] for p in spec["ports"] if p["name"] == probe["port"])
        url = f"http://127.0.0.1:{network.port(pod, number)}{probe['path']}"
        try:
            return httpx.get(url, trust_env=False, verify=False).is_success
        except httpx.TransportError:
            return False

    def in_training(*arguments):
        return run("pulsenet", *arguments, env=container("trainer", "training").env).stdout

    network, training = Network(), Run(tmp_path / "run")
    (tmp_path / "vllm").write_text(VLLM)
    (tmp_path / "vllm").chmod(0o755)
    with Processes(tmp_path) as processes:
        start("trainer", "pulsenet")
        processes.until(lambda: passes("trainer", "pulsenet", "startup"))
        (tmp_path / "inference/ticket").mkdir(parents=True)
        (tmp_path / "inference/ticket/ticket").write_text(in_training("invite"))
        start("inference", "pulsenet")
        processes.until(lambda: passes("inference", "pulsenet", "startup"))
        start("inference", "vllm")
        assert not passes("inference", "pulsenet", "readiness")

        in_training("publish", training.step())
        processes.until(lambda: passes("inference", "pulsenet", "readiness"))
        assert passes("inference", "vllm", "startup") and passes("inference", "vllm", "liveness")
        assert all(passes(pod, "pulsenet", "liveness") for pod in PODS)

        in_training("publish", folder := training.step())
        in_training("wait", "--fleet=1")
        assert files_of(tmp_path / "inference/weights/current") == files_of(folder)

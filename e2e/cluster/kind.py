"""A cluster in Docker containers, whose pods run images built from docker/. Never yet run."""

import json
import shutil
import socket
import subprocess
import threading
from pathlib import Path

from e2e.cluster.provider import CHECKOUT, KUBECONFIG, MIRROR_URL, SHARED, SHARED_MOUNT, Cluster
from e2e.shell import run, succeeds

NAME = "omnistage-e2e"
BASE_SPEC = "/etc/containerd/cri-base.json"
# Waits for its stdin to close, as it does when the process that holds the other end dies.
TETHER = f"cat; kind delete cluster --name {NAME}"
# Joins stdin and stdout to a TCP connection until either side closes. A kind node has no socat.
JOIN = 'exec 3<>"/dev/tcp/$0/$1" || exit; cat <&3 & cat <&0 >&3 & wait -n; kill $(jobs -p)'


class Kind(Cluster):
    name = "kind"
    nodes = (f"{NAME}-worker", f"{NAME}-worker2", f"{NAME}-worker3")
    operator_image = "localhost/omnistage-operator:e2e"
    runtime_image = "localhost/omnistage-runtime:e2e"

    def obstacle(self) -> str | None:
        if missing := [tool for tool in ("kind", "kubectl", "helm") if not shutil.which(tool)]:
            return f"{' and '.join(missing)} on the PATH"
        return None if succeeds("docker", "info") else "a running Docker engine"

    def is_up(self) -> bool:
        return NAME in run("kind", "get", "clusters").split()

    def start(self, *, tethered: bool) -> None:
        if tethered:
            self._tether = subprocess.Popen(
                ["sh", "-c", TETHER], stdin=subprocess.PIPE, start_new_session=True
            )
        self._build_images()
        mounts = [{"hostPath": str(SHARED), "containerPath": str(SHARED)}]
        config = {
            "apiVersion": "kind.x-k8s.io/v1alpha4",
            "kind": "Cluster",
            "nodes": [{"role": "control-plane"}] + 3 * [{"role": "worker", "extraMounts": mounts}],
        }
        run("kind", "create", "cluster", "--name", NAME, "--config=-", stdin=json.dumps(config))
        run("kind", "load", "docker-image", "--name", NAME, self.operator_image, self.runtime_image)
        for node in self.nodes:
            spec = json.loads(run("docker", "exec", node, "cat", BASE_SPEC))
            spec["mounts"].append(SHARED_MOUNT)
            run("docker", "exec", "-i", node, "tee", BASE_SPEC, stdin=json.dumps(spec))
            run("docker", "exec", node, "systemctl", "restart", "containerd")
        run("kubectl", "wait", "nodes", "--all", "--for=condition=Ready", "--timeout=5m")

    def _build_images(self) -> None:
        for part, image in (("operator", self.operator_image), ("runtime", self.runtime_image)):
            dockerfile = CHECKOUT / f"docker/{part}.Dockerfile"
            run("docker", "build", "-f", dockerfile, "-t", image, CHECKOUT)
        with_engines = (
            f"FROM {self.runtime_image}\nCOPY . /opt/e2e\n"
            f"ENV PYTHONPATH=/opt HF_ENDPOINT={MIRROR_URL}\n"
        )
        run(
            "docker", "build", "-f-", "-t", self.runtime_image, CHECKOUT / "e2e", stdin=with_engines
        )

    def stop(self) -> None:
        run("kind", "delete", "cluster", "--name", NAME, "--kubeconfig", KUBECONFIG)

    def load_image(self, archive: Path) -> None:
        run("kind", "load", "image-archive", "--name", NAME, archive)

    def inside(self) -> list[str]:
        return ["docker", "exec", "-i", self.nodes[0]]

    def connect(self, host: str, port: int) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [*self.inside(), "bash", "-c", JOIN, host, str(port)]
            joint = subprocess.Popen(command, stdin=theirs, stdout=theirs)
        threading.Thread(target=joint.wait, daemon=True).start()
        return ours

    def power_off(self, node: str) -> None:
        run("docker", "pause", node)

    def power_on(self, node: str) -> None:
        run("docker", "unpause", node)

"""Containers as plain processes: a volume is a folder, and each port a free one on loopback."""

import json
import re
import shlex
from collections import defaultdict

from system.deployment.scratch import DEPLOY, environment, free_port, moved


def instructions():
    text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
    return re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE)


IMAGE = dict(instructions())  # The last of each kind.
ENTRYPOINT = json.loads(IMAGE["ENTRYPOINT"])
IMAGE_ENV = dict(each.split("=") for each in shlex.split(IMAGE["ENV"]) if each[:5] != "PATH=")


class Network:
    """Hosts by name. The containers of one pod share one."""

    def __init__(self):
        self._ports = defaultdict(free_port)

    def port(self, host, number):
        return self._ports[host, int(number)]

    def localize(self, host, text):
        def place(hit):
            target = host if hit[1] in ("0.0.0.0", "127.0.0.1") else hit[1]
            return f"127.0.0.1:{self.port(target, hit[2])}"

        text = re.sub(r"--port (\d+)", lambda hit: f"--port {self.port(host, hit[1])}", text)
        return re.sub(r"([\w.-]+):(\d+)\b", place, text)


class Container:
    def __init__(self, network, host, mounts, env):
        """`mounts` maps paths to folders. The rest of the file system is not the container's."""
        self._network, self._host, self._mounts = network, host, mounts
        for folder in mounts.values():
            folder.mkdir(parents=True, exist_ok=True)
        self.env = environment(**{key: self._localize(value) for key, value in env.items()})

    def command(self, *words):
        if {"serve", "join"} & set(words) and not any("--listen" in word for word in words):
            words += ("--listen=0.0.0.0:7857",)  # The default, which must move to loopback too.
        return [self._localize(word) for word in words]

    def _localize(self, text):
        for path in re.findall(r"(?<![\w/:])/[\w/.-]+", text):
            assert moved(path, self._mounts) != path, f"{path} is in no volume of {self._host}"
        return moved(self._network.localize(self._host, text), self._mounts)

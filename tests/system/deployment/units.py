"""A scratch root that install.sh has filled, and its units started as systemd would start them."""

import re
import shlex
import shutil
import socket
from collections import defaultdict

from system.deployment.scratch import DEPLOY, PATIENCE_SECONDS, environment, moved, run

UNITS = "usr/local/lib/systemd/system"


class Root:
    def __init__(self, path):
        self.path = path
        tops = "/opt/pulsenet", "/etc/pulsenet", "/var/lib/pulsenet", "/var/cache"
        self._folders = {top: f"{path}{top}" for top in tops}
        (path / "etc").mkdir(parents=True)

    def install(self, *arguments, env=None, **options):
        env = (env or environment()) | {"ROOT": str(self.path)}
        return run(DEPLOY / "systemd/install.sh", *arguments, env=env, **options)

    def settings(self, name):
        return self.path / f"etc/pulsenet/{name}.toml"

    def localize(self, name):
        """Keep a node's folders in this root, and its port on loopback."""
        text = moved(self.settings(name).read_text(), self._folders)
        text, count = re.subn(r"(?m)^listen = .*", 'listen = "127.0.0.1:0"', text)
        assert count == 1
        self.settings(name).write_text(text)

    def unit(self, role, name):
        """Each key's values."""
        files = [self.path / UNITS / f"pulsenet-{role}@.service"]
        files += sorted((self.path / UNITS).glob("pulsenet-.service.d/*.conf"))
        text = "".join(file.read_text() for file in files).replace("\\\n", "").replace("%i", name)
        keys = defaultdict(list)
        for key, value in re.findall(r"^(\w+)=(.*)", moved(text, self._folders), re.MULTILINE):
            keys[key].append(value)
        return keys

    def start(self, processes, role, name, prefix=(), env=None, owner=None):
        """Give the process once it is ready, and the socket that gets its notifications."""
        unit, runtime = self.unit(role, name), self.path / "run" / name
        folders = [runtime, self.path / "var/lib" / unit["StateDirectory"][0]]
        folders.append(self.path / "var/cache" / unit["CacheDirectory"][0])
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        runtime.chmod(0o700)
        for credential in unit["LoadCredential"]:
            key, source = credential.split(":")
            shutil.copyfile(source, runtime / key)
        manager = processes.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        manager.bind("")  # The kernel picks an abstract name.
        manager.settimeout(PATIENCE_SECONDS)
        for folder in folders if owner else ():
            shutil.chown(folder, owner, owner)
        env = (env or environment()) | dict(each.split("=") for each in unit["Environment"])
        env |= {
            "NOTIFY_SOCKET": f"@{manager.getsockname()[1:].decode()}",
            "WATCHDOG_USEC": "1000000",
        }
        command = unit["ExecStart"][0].replace("${CREDENTIALS_DIRECTORY}", str(runtime))
        process = processes.start(name, [*prefix, *shlex.split(command)], env=env, cwd="/")
        hear(manager, "READY=1")
        return process, manager


def hear(manager, line):
    while line not in manager.recv(4096).decode().splitlines():
        pass

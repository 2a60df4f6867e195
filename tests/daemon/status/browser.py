"""Headless Chromium, driven over its DevTools pipe."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
PATIENCE_SECONDS = 60
FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
)


@contextmanager
def browser(profile):
    ours, theirs = socket.socketpair()
    ours.settimeout(PATIENCE_SECONDS)
    # It reads commands from descriptor 3, and answers on 4.
    command = "sh", "-c", 'exec "$@" 3<&0 4<&0', "sh", CHROMIUM, f"--user-data-dir={profile}"
    with theirs:
        process = subprocess.Popen([*command, *FLAGS], stdin=theirs, start_new_session=True)
    try:
        yield Tab(ours)
    finally:
        ours.close()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Tab:
    def __init__(self, pipe):
        self._pipe, self._unread, self._calls, self._session = pipe, b"", 0, {}
        self._events = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in "Log", "Network", "Runtime":
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        self._calls += 1
        request = {"id": self._calls, "method": method, "params": params, **self._session}
        self._pipe.sendall(json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != self._calls:
            self._events.append(message)
        assert "result" in message, message
        return message["result"]

    def open(self, url, width=1000, scheme="light"):
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 600}
        self.call("Emulation.setDeviceMetricsOverride", **screen)
        colours = {"name": "prefers-color-scheme", "value": scheme}
        self.call("Emulation.setEmulatedMedia", features=[colours])
        self.value("window.isOld = true")
        self._events.clear()
        self.call("Page.navigate", url=url)
        self.until("!window.isOld && document.readyState == 'complete'")

    def value(self, expression):
        found = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in found, found
        return found["result"].get("value")

    def texts(self, selector):
        return self.value(f"[...document.querySelectorAll({selector!r})].map(e => e.textContent)")

    def until(self, expression):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self.value(expression):
            assert time.monotonic() < deadline, expression
            time.sleep(0.05)

    @property
    def complaints(self):
        """Such as a script's error, or a breach of the content security policy."""
        return self._of("Log.entryAdded") + self._of("Runtime.exceptionThrown")

    @property
    def requested(self):
        return {each["request"]["url"] for each in self._of("Network.requestWillBeSent")}

    def _of(self, method):
        return [event["params"] for event in self._events if event.get("method") == method]

    def _receive(self):
        while b"\0" not in self._unread:
            piece = self._pipe.recv(1 << 20)
            assert piece, "Chromium has ended"
            self._unread += piece
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

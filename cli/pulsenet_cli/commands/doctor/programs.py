"""Whether the node, its engines and the codec run."""

import time
from collections.abc import Iterator
from pathlib import Path

from pulsenet import _codec
from pulsenet._client.connection import Client
from pulsenet._errors import NoNodeError
from pulsenet._format import control
from pulsenet_cli.commands.doctor.examination import Examination, Finding, failure
from pulsenet_cli.commands.node import read_engine_key

_ANSWER_SECONDS = 10
_LOADING_SECONDS = 10  # Kernels that take longer were compiled.


def check_node(exam: Examination) -> Iterator[Finding]:
    client = Client(exam.data)
    try:
        node = client.call(control.GetStatus(), control.Status, silence=_ANSWER_SECONDS)
        log = client.call(control.GetLog(None, 1), control.Log, silence=_ANSWER_SECONDS)
    except NoNodeError as error:
        yield failure(str(error))._replace(result="warning")
        return
    exam.node, exam.weights = node, Path(node.weights_dir or exam.weights)
    exam.model_bytes = log.records[0].dense_bytes if log.records else 0
    has = f"version {node.version}" if node.version else "no version"
    detail = f"{node.name} runs as {node.role}, and is {node.state}, with {has}."
    if node.state == "stuck":
        yield Finding("failed", detail, node.reason)
    else:
        yield Finding("warning" if node.reason else "ok", detail, node.reason)


def check_engine(exam: Examination) -> Iterator[Finding]:
    if exam.node:
        faults = {engine.name: engine.fault for engine in exam.node.engines}
    else:
        from pulsenet_daemon.engines import group

        names = "engine-key-file", "engine-admin-key-file"
        key, admin_key = (read_engine_key(exam.chosen[name].value) for name in names)
        chosen = exam.chosen["engine"].value
        faults = {f"{kind}={url}": group.examine(kind, url, key, admin_key) for kind, url in chosen}
    for name, fault in faults.items():
        yield failure(fault) if fault else Finding("ok", f"{name} shows no fault.")
    if not faults:
        yield Finding("skipped", "No --engine is given.")


def check_kernels(exam: Examination) -> Iterator[Finding]:
    old = bytes(range(256)) * 64
    new, rebuilt, began = b"\1" + old[1:], bytearray(old), time.monotonic()
    reinstall = "Install pulsenet again, in a fresh environment."
    try:
        payload, _ = _codec.encode(memoryview(old), memoryview(new), "BF16")
        _codec.decode(payload, memoryview(rebuilt))
    except Exception as error:  # numba and LLVM fail in many ways.
        yield Finding("failed", f"The codec does not run: {error!r:.300}.", reinstall)
        return
    if rebuilt != new:
        yield Finding("failed", "The codec gives wrong bytes.", reinstall)
    elif (seconds := time.monotonic() - began) > _LOADING_SECONDS:
        remedy = "If that happens every time, set NUMBA_CACHE_DIR to a folder that can be written."
        yield Finding("warning", f"The codec works, after {seconds:.0f} s of compiling.", remedy)
    else:
        yield Finding("ok", "The codec loads, and a sample patch comes back exact.")

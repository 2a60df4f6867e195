"""A socket in place of a checkpoint's file."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from safetensors.numpy import save

from pulsenet._checkpoint import socket_file
from pulsenet._checkpoint.source import Source
from pulsenet._errors import PulsenetError

NUMBERS = np.arange(700_000, dtype=np.int32)
FILE = save({f"{n:04}": each for n, each in enumerate(np.split(NUMBERS, 1000))})


@contextmanager
def pulled():
    def read(offset, buffer):
        buffer[:] = FILE[offset : offset + len(buffer)]
        pulls.append(offset)

    (client, node), pulls = socket.socketpair(), []
    with client, node, ThreadPoolExecutor(1) as pool:
        pool.submit(socket_file.answer_pulls, client, len(FILE), read)
        try:
            yield Source({"model.safetensors": node.fileno()}), client, pulls
        finally:
            node.shutdown(socket.SHUT_RDWR)


def read_all(source):
    buffers = [memoryview(bytearray(segment.size)) for segment in source.layout.segments]
    for segment, buffer in zip(source.layout.segments, buffers, strict=True):
        source.read(segment, buffer)
    return b"".join(buffers)


def test_small_tensors_share_their_round_trips():
    with pulled() as (source, _, pulls):
        pulls.clear()  # Those of the header.
        assert read_all(source) == NUMBERS.tobytes()
    assert len(pulls) == 3


def test_a_client_that_goes_away_makes_no_checkpoint():
    with pulled() as (source, client, _), pytest.raises(PulsenetError, match="stopped sending"):
        client.shutdown(socket.SHUT_RDWR)
        read_all(source)


def test_a_frozen_client_does_not_hold_the_node(monkeypatch):
    monkeypatch.setattr(socket_file, "_SILENCE_SECONDS", 0.01)
    client, node = socket.socketpair()
    with client, node, pytest.raises(PulsenetError, match="stopped sending"):
        Source({"model.safetensors": node.fileno()})

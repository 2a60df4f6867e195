"""The client's side of the socket, against a mock node and with its times scaled down."""

import socket
import threading
from contextlib import ExitStack, nullcontext, suppress

import pytest

from pulsenet import NoNodeError, WaitTimeoutError
from pulsenet._client import connection, publication, waits
from pulsenet._client.connection import Client
from pulsenet._format import control, messages
from pulsenet._os.control_socket import mark_starting, socket_address

REACHED = control.Reached(3, [])
UNKNOWN = control.Failure("PulsenetError", "The request is malformed.")  # As 0.1.0 takes a ping.


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    for name in "SILENCE_SECONDS", "_PING_SECONDS", "_TICK_SECONDS", "_NOTE_SECONDS":
        monkeypatch.setattr(connection, name, getattr(connection, name) / 100)
    monkeypatch.setattr(waits, "_DYING_SECONDS", 0)


@pytest.fixture
def notes():
    return []


@pytest.fixture
def client(tmp_path, notes):
    return Client(tmp_path, show_note=notes.append)


@pytest.fixture
def node(tmp_path):
    """Starts a node that calls `answer` with each request and its socket, or a frozen one."""

    def serve(listener, answer):
        with suppress(OSError):
            while True:
                link = stack.enter_context(listener.accept()[0])
                (length,) = control.LENGTH.unpack(link.recv(4, socket.MSG_WAITALL))
                body = link.recv(length, socket.MSG_WAITALL)
                answer(messages.decode_any(body, control.Request, "It"), link)

    def start(answer=None):
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        with socket_address(tmp_path) as address:
            listener.bind(address)
        listener.listen()
        if answer:
            (thread := threading.Thread(target=serve, args=(listener, answer))).start()
            stack.callback(thread.join)
            stack.callback(listener.shutdown, socket.SHUT_RDWR)

    with ExitStack() as stack:
        yield start


def publish(client):
    return publication.publish(client, lambda: nullcontext({}), None, {}, 0)


def test_a_frozen_node_is_an_error_after_a_stated_silence(client, node):
    node()
    for call in lambda: publish(client), lambda: waits.wait(client, None, None):
        with pytest.raises(WaitTimeoutError, match="has been silent for"):
            call()


@pytest.mark.parametrize("pong", [control.Pong(), UNKNOWN])
def test_a_node_that_answers_pings_may_take_any_time(client, node, pong):
    links = []

    def answer(request, link):
        links.append(link)
        if isinstance(request, control.Ping):
            link.sendall(control.frame(pong))
        if len(links) == 15:  # Which is past the longest silence.
            links[0].sendall(control.frame(REACHED))

    node(answer)
    assert waits.wait(client, None, None) == 3


@pytest.mark.parametrize(("pong", "tries"), [(control.Pong(), 30), (UNKNOWN, 1)])
def test_a_publish_is_repeated_only_so_often_and_where_that_is_safe(client, node, pong, tries):
    requests = []

    def answer(request, link):
        if isinstance(request, control.Ping):
            link.sendall(control.frame(pong))
        else:
            requests.append(request)
        link.close()

    node(answer)
    with pytest.raises(NoNodeError, match="stopped before it answered"):
        publish(client)
    assert [each.is_repeat for each in requests] == [False] + [True] * (tries - 1)
    assert len({each.request_id for each in requests}) == 1


def test_a_note_from_the_node_is_shown_as_plain_text(client, node, notes):
    note = control.Progress("Waiting", 0, 0, "For \x1b[2Jgpu-1.")
    node(lambda _, link: link.sendall(control.frame(note) + control.frame(REACHED)))
    waits.wait(client, None, None)
    assert notes == ["For \\x1b[2Jgpu-1."]


def test_a_node_that_is_starting_is_waited_for_and_no_other(client, node, notes):
    def finish_starting(note):
        notes.append(note)
        node(lambda _, link: link.sendall(control.frame(REACHED)))

    with pytest.raises(NoNodeError, match="No node is running"):
        client.call(control.Ping(), control.Reached)
    with mark_starting(client.data_dir):
        with pytest.raises(NoNodeError, match="is still starting"):
            waits.wait(client, None, timeout=0)
        client.show_note = finish_starting
        assert client.call(control.Ping(), control.Reached) == REACHED
    assert notes == [f"Waiting for the node in {client.data_dir} to start."]


def test_a_wait_tells_the_node_whom_the_last_one_left_behind(client, node):
    asked = []

    def answer(request, link):
        asked.append(getattr(request, "laggards", None))
        link.sendall(control.frame(control.Reached(3, [], b"b")))

    node(answer)
    for _ in range(2):
        waits.wait(client, None, None, 0.5)
    assert [each for each in asked if each is not None] == [b"", b"b"]

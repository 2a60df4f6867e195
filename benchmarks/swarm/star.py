"""The HTTP star: every peer downloads from the source. With one peer, it is the floor."""

from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from multiprocessing.pool import ThreadPool
from socketserver import ThreadingTCPServer
from threading import Thread

from nodes import TIMEOUT_SECONDS
from swarm.meter import Reading, metered
from system.namespaces.network import Host


class _Server(ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 1024


def download(source: Host, peers: list[Host], size: int) -> Reading:
    body = bytes(size)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response_only(200)
            self.send_header("Content-Length", str(size))
            self.end_headers()
            self.wfile.write(body)

    def fetch(peer: Host) -> None:
        with peer.inside():
            connection = HTTPConnection(*server.server_address, timeout=TIMEOUT_SECONDS)
            connection.request("GET", "/")
        with connection.getresponse() as response:
            if sum(map(len, iter(lambda: response.read(1 << 20), b""))) != size:
                raise ConnectionError(f"{peer.address} got only part of the download.")

    with source.inside():
        server = _Server((source.address, 0), Handler)
    with server, ThreadPool(len(peers)) as pool:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            with metered(source, peers) as reading:
                pool.map(fetch, peers)
        finally:
            server.shutdown()
    return reading

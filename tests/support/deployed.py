"""`provision`, `serve` and `join` as real processes, and a proxy to put between them."""

import selectors
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from fedsift.deploy.process import free_port
from tests.support.processes import until
from tests.support.runs import Outputs, cli


class Federation:
    def __init__(self, capsys, processes, sites, host="127.0.0.1"):
        self.capsys, self.processes, self.port = capsys, processes, free_port()
        self.provision("--host", host, "--port", self.port, *(f"--site={s}" for s in sites))
        self.outputs = Outputs(Path("out"))

    def provision(self, *arguments, folder="keys"):
        status, out, _ = cli(self.capsys, "provision", folder, *arguments)
        assert status == 0
        return out

    def serve(self, *arguments):
        listen = ["--listen", f"127.0.0.1:{self.port}"]
        return self.processes.start(
            "fedsift", "serve", "keys/coordinator", *listen, "--out", "out", *arguments
        )

    def join(self, site, *arguments, bundle=None):
        return self.processes.start("fedsift", *_joining(site, bundle), *arguments)

    def visit(self, site, status=0, bundle=None):
        """What `join --once` printed. It runs in this process, and its SuperNode as a child."""
        ended, _, text = cli(self.capsys, *_joining(site, bundle), "--once")
        assert ended == status, text
        assert "Traceback" not in text
        return text


def _joining(site, bundle):
    return "join", bundle or f"keys/sites/{site}", "--data", next(Path("data").glob(f"{site}*"))


def said(process, text):
    until(lambda: text in process.log.read_text())


@contextmanager
def proxy(port):
    """Yields its address, and the requests that it got. Every tunnel leads to `port` here."""
    requests = []

    def tunnel(near):
        requests.append(near.recv(4096).decode().partition(" HTTP")[0])
        with socket.create_connection(("127.0.0.1", port)) as far:
            near.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
            _relay(near, far, bytearray())

    with _serving(tunnel) as address:
        yield f"http://{address}", requests


@contextmanager
def tap(port):
    """Yields an address that leads to `port` here, and all that each connection has sent to it."""
    sent = []

    def record(near):
        sent.append(stream := bytearray())
        with socket.create_connection(("127.0.0.1", port)) as far:
            _relay(near, far, stream)

    with _serving(record) as address:
        yield address, sent


def _relay(near, far, from_near):
    with selectors.DefaultSelector() as ends:
        ends.register(far, selectors.EVENT_READ, near)
        ends.register(near, selectors.EVENT_READ, far)
        while chunk := (ready := ends.select()[0][0]).fileobj.recv(2**16):
            if ready.fileobj is near:
                from_near += chunk
            ready.data.sendall(chunk)


@contextmanager
def _serving(handle):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                handle(self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()

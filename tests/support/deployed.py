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
        bundle, data = bundle or f"keys/sites/{site}", next(Path("data").glob(f"{site}*"))
        return self.processes.start("fedsift", "join", bundle, "--data", data, *arguments)

    def visit(self, site, status=0):
        """What `join --once` printed."""
        process = self.join(site, "--once")
        assert process.wait(300) == status
        text = process.log.read_text()
        assert "Traceback" not in text
        return text


def said(process, text):
    until(lambda: text in process.log.read_text())


@contextmanager
def proxy(port):
    """Yields its address, and the requests that it got. Every tunnel leads to `port` here."""
    requests = []

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            requests.append(self.request.recv(4096).decode().partition(" HTTP")[0])
            with (
                suppress(OSError),
                socket.create_connection(("127.0.0.1", port)) as far,
                selectors.DefaultSelector() as ends,
            ):
                self.request.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
                ends.register(far, selectors.EVENT_READ, self.request)
                ends.register(self.request, selectors.EVENT_READ, far)
                while chunk := (ready := ends.select()[0][0]).fileobj.recv(2**16):
                    ready.data.sendall(chunk)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}", requests
        server.shutdown()

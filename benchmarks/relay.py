"""A bad link on loopback: a TCP relay that counts, throttles, delays and cuts."""

import math
import queue
import socket
import threading
import time
from contextlib import suppress

from fedsift.deploy.process import free_port


class Relay:
    """Stands in front of the Fleet port. The rate and the delay hold for each direction."""

    def __init__(self, bits_per_second: float = math.inf, delay: float = 0.0) -> None:
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port, self.behind = self._server.getsockname()[1], free_port()
        self.rate, self.delay = bits_per_second / 8, delay
        self.bytes = 0
        """TCP payload, both ways."""
        self.cut_at = math.inf
        """Connections are broken once, when `bytes` passes this."""
        self._lock = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            near, _ = self._server.accept()
            try:
                far = socket.create_connection(("127.0.0.1", self.behind))
            except OSError:
                near.close()
                continue
            for source, sink in ((near, far), (far, near)):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                flight: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
                threading.Thread(target=self._take, args=(source, flight), daemon=True).start()
                threading.Thread(target=self._give, args=(sink, flight), daemon=True).start()

    def _take(self, source: socket.socket, flight: queue.SimpleQueue[tuple[float, bytes]]) -> None:
        with suppress(OSError):
            while chunk := source.recv(1400 if self.rate < math.inf else 2**14):
                time.sleep(len(chunk) / self.rate)
                with self._lock:
                    self.bytes += len(chunk)
                    if self.bytes > self.cut_at:
                        self.cut_at = math.inf
                        break
                flight.put((time.monotonic() + self.delay, chunk))
        flight.put((0.0, b""))

    def _give(self, sink: socket.socket, flight: queue.SimpleQueue[tuple[float, bytes]]) -> None:
        with suppress(OSError), sink:
            while (item := flight.get())[1]:
                time.sleep(max(0, item[0] - time.monotonic()))
                sink.sendall(item[1])
            sink.shutdown(socket.SHUT_RDWR)

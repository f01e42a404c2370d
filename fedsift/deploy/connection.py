"""One connection of a site: a SuperNode under a watchdog, and in plain words why it failed."""

import json
import os
import queue
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509

from fedsift.deploy import process
from fedsift.deploy.credentials import Bundle
from fedsift.errors import UserError

SILENCE = 180.0
"""A SuperNode that completes no call but heartbeats for this long is deaf, or its link is dead."""
_CLOCK = "Set this machine's clock, best by NTP"


@dataclass
class LostError(Exception):
    cause: str
    lasting: bool = False
    """Trying again will not mend it."""


class Connection:
    def __init__(self, child: process.Child, folder: Path, home: Path, address: str) -> None:
        self._folder, self._home, self._address = folder, home, address
        self._events: queue.SimpleQueue[list[str] | None] = queue.SimpleQueue()
        self._ever_called = False
        self.heard = time.monotonic()
        self.connected = False
        self.busy = False
        """A message or a reply is on its way."""
        self.trouble = ""
        """Why the latest call failed, while the SuperNode goes on trying."""
        threading.Thread(target=self._listen, args=[child], daemon=True).start()

    def has_message(self) -> bool:
        """Waits a moment for one. Raises LostError if this SuperNode is of no more use."""
        try:
            event = self._events.get(timeout=1)
        except queue.Empty:
            event = ["", "", ""]
        if event is None:
            if not self._ever_called:
                raise UserError(
                    f"Flower's SuperNode did not start:{process.last_words(self._home)}"
                )
            raise LostError(self.trouble or "the connection was lost")
        call, code, details = event
        self._ever_called |= bool(call)
        if code == "OK" and call != "SendNodeHeartbeat":
            self.heard, self.connected, self.trouble = time.monotonic(), True, ""
            self.busy = call != "PullMessages"
        elif code == "UNAVAILABLE" and not _is_certificate(details):
            self.heard, self.trouble = time.monotonic(), self._unreachable(details)
        elif code not in ("", "OK") and call != "SendNodeHeartbeat":
            raise self._refusal(details)
        if time.monotonic() > self.heard + SILENCE:
            raise LostError("the connection has gone silent")
        return (call, code) == ("ConfirmMessageReceived", "OK")

    def _listen(self, child: process.Child) -> None:
        assert child.stdout
        with child.stdout:
            for line in child.stdout:
                self._events.put(json.loads(line))
        self._events.put(None)

    def _unreachable(self, details: str) -> str:
        if details == process.IN_USE:
            return "this site's key is in use. If by no other machine, it is free within a minute"
        proxy = proxy_for(self._address).rpartition("@")[2]
        through = f" through the proxy {proxy}" * bool(proxy)
        return f"the coordinator at {self._address} cannot be reached{through}"

    def _refusal(self, details: str) -> LostError:
        now = datetime.now(UTC)
        if details == process.REVOKED:
            cause = "the coordinator has revoked this site"
        elif details == process.UNKNOWN:
            cause = "the coordinator refused this site's key, which is not on its roster"
        elif details == "Invalid timestamp":
            cause = (
                f"the clock here says {now:%F %T} UTC, over 5 s ahead of the coordinator's or 5"
                f" minutes behind it. {_CLOCK}"
            )
        elif _is_certificate(details):
            authority = x509.load_pem_x509_certificate((self._folder / "ca.crt").read_bytes())
            cause = f"the server at {self._address} has no certificate of this federation"
            cause += ", or a proxy opens TLS"
            if "not yet valid" in details or not (
                authority.not_valid_before_utc < now < authority.not_valid_after_utc
            ):
                cause = f"the clock here says {now:%F}, when the certificate is not valid. {_CLOCK}"
        else:
            return LostError("the connection was lost")
        return LostError(cause, lasting=True)


@contextmanager
def connect(
    folder: Path, bundle: Bundle, store_id: str, home: Path, port: int
) -> Iterator[Connection]:
    arguments = [
        *("--superlink", bundle.coordinator, "--root-certificates", folder / "ca.crt"),
        *("--auth-supernode-private-key", folder / "site.key"),
        *("--isolation", "process", "--host", "127.0.0.1", "--port", port),
    ]
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"grpc_proxy": proxy} if (proxy := proxy_for(bundle.coordinator)) else {}
    environment |= {process.STORE_ID: store_id}
    with process.flower("flower-supernode", home, environment, *arguments) as child:
        yield Connection(child, folder, home, bundle.coordinator)


def proxy_for(address: str) -> str:
    """By the usual variables, in either case. A proxy's loopback is never ours."""
    proxies, host = urllib.request.getproxies(), address.rpartition(":")[0]
    proxy = proxies.get("grpc") or proxies.get("https") or proxies.get("http")
    local = host in ("localhost", "[::1]") or host.startswith("127.")
    if not proxy or local or urllib.request.proxy_bypass(address):
        return ""
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_certificate(details: str) -> bool:
    return "CERTIFICATE_VERIFY_FAILED" in details or "Hostname Verification" in details

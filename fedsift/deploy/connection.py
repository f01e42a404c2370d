"""One connection of a site: a SuperNode under a watchdog, and in plain words why it failed."""

import os
import queue
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cryptography import x509
from flwr.app import Message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import message_pb2

from fedsift.deploy import process
from fedsift.deploy.credentials import Bundle
from fedsift.deploy.tickets import Tickets
from fedsift.errors import UserError

SILENCE = 180.0
"""A SuperNode that completes no call but heartbeats for this long is deaf, or its link is dead."""
_SET_CLOCK = "Set this machine's clock, best by NTP"


@dataclass
class LostError(Exception):
    cause: str
    lasting: bool = False
    """Trying again will not mend it."""


class Connection:
    """A SuperNode's messages, and the state of its link, kept up from the calls that it reports."""

    def __init__(
        self, child: process.Child, folder: Path, home: Path, address: str, tickets: Tickets
    ) -> None:
        self._child = child
        self._tickets = tickets
        self._bundle_folder = folder
        self._home = home
        self._address = address
        self._events: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
        """What the SuperNode has told us; then None, once it has ended."""
        self._ever_called = False
        self.heard = time.monotonic()
        """When the SuperNode last showed a sign of life other than a heartbeat."""
        self.connected = False
        self.busy = False
        """A message or a reply is on its way."""
        self.trouble = ""
        """Why the latest call failed, while the SuperNode goes on trying."""
        self.code = b""
        """The run's app bundle, if the owner allows code."""
        threading.Thread(target=self._listen, daemon=True).start()

    def receive(self) -> Message | None:
        """Wait a second for a message. Raises LostError if this SuperNode is of no more use."""
        try:
            event = self._events.get(timeout=1)
        except queue.Empty:
            event = []
        match event:
            case None if self._ever_called:
                raise LostError(self.trouble or "the connection was lost")
            case None:
                raise UserError(f"The SuperNode did not start:{process.log_tail(self._home)}")
            case [process.MESSAGE, message]:
                return message_from_proto(message_pb2.Message.FromString(message))
            case [process.CALL, method, code, details]:
                self._note_call(method, code, details)
            case [process.CODE, bundle]:
                self.code = bundle
            case [process.IDLE]:
                self.busy = False
        if time.monotonic() > self.heard + SILENCE:
            raise LostError("the connection has gone silent")
        return None

    def send(self, reply: Message) -> None:
        """Hand over the reply to the last message. The SuperNode sends it in its own time."""
        assert self._child.stdin
        self.heard = time.monotonic()
        self.busy = True
        with suppress(OSError):  # it has ended, which `receive` will say
            process.write_record(self._child.stdin, message_to_proto(reply).SerializeToString())

    def _note_call(self, method: str, code: str, details: str) -> None:
        self._ever_called = True
        if code == "UNAVAILABLE" and not _is_certificate_error(details):
            self.heard = time.monotonic()
            self.trouble = self.why_unreachable(details)
        elif method != "SendNodeHeartbeat":
            if code != "OK":
                raise self._refusal(details)
            if method == "ActivateNode":
                self._tickets.taken()
            self.heard = time.monotonic()
            self.connected = True
            self.trouble = ""
            self.busy = method != "PullMessages"

    def _listen(self) -> None:
        assert self._child.stdout
        with self._child.stdout as pipe:
            for event in process.read_records(pipe):
                self._events.put(event)
        self._events.put(None)

    def why_unreachable(self, details: str = "") -> str:
        if details == process.IN_USE:
            return "this site's key is in use. If by no other machine, it is free within a minute"
        proxy = proxy_for(self._address).rpartition("@")[2]  # without any password
        through = f" through the proxy {proxy}" if proxy else ""
        return f"the coordinator at {self._address} cannot be reached{through}"

    def _refusal(self, details: str) -> LostError:
        """Turn the details of a failed call into an error that names the cause."""
        now = datetime.now(UTC)
        if details == process.REVOKED:
            cause = "the coordinator has revoked this site"
        elif details == process.UNKNOWN:
            cause = "the coordinator refused this site's key, which is not on its roster"
        elif details == process.SHARED:
            cause = (
                "another device uses this site's bundle. Give each its own, or if that one is gone"
                " for good, delete the file `id` in this one's store"
            )
        elif details == "Invalid timestamp":
            cause = (
                f"the clock here says {now:%F %T} UTC, over 5 s ahead of the coordinator's or 5"
                f" minutes behind it. {_SET_CLOCK}"
            )
        elif _is_certificate_error(details):
            cause = self._why_untrusted(details, now)
        else:
            return LostError("the connection was lost")
        return LostError(cause, lasting=True)

    def _why_untrusted(self, details: str, now: datetime) -> str:
        """Tell a wrong clock from a server that has the wrong certificate."""
        authority = x509.load_pem_x509_certificate((self._bundle_folder / "ca.crt").read_bytes())
        in_date = authority.not_valid_before_utc < now < authority.not_valid_after_utc
        if "not yet valid" in details or not in_date:
            return f"the clock here says {now:%F}, when the certificate is not valid. {_SET_CLOCK}"
        return (
            f"the server at {self._address} has no certificate of this federation, or a proxy"
            " opens TLS"
        )


@contextmanager
def connect(
    folder: Path, bundle: Bundle, tickets: Tickets, home: Path, takes_code: bool
) -> Iterator[Connection]:
    """Start a SuperNode that dials the bundle's coordinator."""
    environment = {
        name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")
    }
    if proxy := proxy_for(bundle.coordinator):
        environment["grpc_proxy"] = proxy
    environment[process.TICKETS] = str(tickets)
    arguments = bundle.coordinator, folder, takes_code
    with process.start("supernode", home, environment, *arguments) as child:
        yield Connection(child, folder, home, bundle.coordinator, tickets)


def proxy_for(address: str) -> str:
    """The URL of the proxy that the environment sets for `address`, or "". Loopback has none."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get("grpc") or proxies.get("https") or proxies.get("http")
    host = address.rpartition(":")[0]
    is_loopback = host in ("localhost", "[::1]") or host.startswith("127.")
    if not proxy or is_loopback or urllib.request.proxy_bypass(address):
        return ""
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_certificate_error(details: str) -> bool:
    return "CERTIFICATE_VERIFY_FAILED" in details or "Hostname Verification" in details

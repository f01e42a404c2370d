"""What stands between a site and its coordinator: pieces, the watchdog, proxies and clocks."""

import os
from pathlib import Path
from types import SimpleNamespace

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsift.deploy import connection, process
from fedsift.deploy.connection import Connection, LostError, proxy_for
from fedsift.deploy.credentials import provision
from fedsift.deploy.tickets import Tickets
from fedsift.protocol import transport


@given(st.integers(0, 5 * transport.PIECE))
def test_a_record_travels_in_pieces_that_a_slow_link_can_finish(length):
    content = transport.wrap(blob := os.urandom(length))
    assert transport.unwrap(content) == blob
    assert max(len(piece["record"]) for piece in content.values()) <= transport.PIECE


def hearing(*events):
    """A connection whose SuperNode reports these calls."""
    provision(Path("keys"), "localhost", None, ["a"], [])
    reading, writing = os.pipe()
    os.write(writing, b"".join(msgpack.packb([process.CALL, *event]) for event in events))
    child = SimpleNamespace(stdout=os.fdopen(reading, "rb"))
    return Connection(child, Path("keys/sites/a"), Path(), "localhost:9092", Tickets(Path("store")))


def test_a_supernode_that_only_beats_is_given_up(monkeypatch):
    beating = hearing(["PullMessages", "OK", ""], ["SendNodeHeartbeat", "OK", ""])
    assert not beating.receive() and beating.connected
    beating.heard -= connection.SILENCE
    with pytest.raises(LostError, match="silent"):
        beating.receive()


@pytest.mark.parametrize(
    ("code", "details", "cause", "lasting"),
    [
        ("UNAUTHENTICATED", "Invalid timestamp", "Set this machine's clock", True),
        ("UNAVAILABLE", "CERTIFICATE_VERIFY_FAILED: not yet valid", "the clock here says", True),
        ("UNAVAILABLE", "CERTIFICATE_VERIFY_FAILED", "no certificate of this federation", True),
        ("UNAUTHENTICATED", "Invalid node ID", "the connection was lost", False),
    ],
)
def test_a_failed_call_is_put_into_words(code, details, cause, lasting):
    with pytest.raises(LostError, match=cause) as lost:
        hearing(["PullMessages", code, details]).receive()
    assert lost.value.lasting == lasting


def test_the_proxy_is_found_by_the_usual_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HTTPS_PROXY", "gate.test:3128")
    monkeypatch.setenv("no_proxy", ".ward.test")
    found = map(proxy_for, ["hub.test:9092", "hub.ward.test:9092", "127.0.0.1:9092"])
    assert list(found) == ["http://gate.test:3128", "", ""]

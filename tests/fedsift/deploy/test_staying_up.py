"""No fault of one site, and none of Flower's, stops the coordinator."""

import errno
import os
import shutil
import signal
import socket
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import grpc
import psutil
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message, Metadata
from flwr.client.grpc_rere_client.node_auth_client_interceptor import NodeAuthClientInterceptor
from flwr.proto.fleet_pb2 import ActivateNodeRequest, PullMessagesRequest
from flwr.proto.fleet_pb2_grpc import FleetStub
from flwr.proto.node_pb2 import Node
from flwr.server.superlink.fleet.grpc_rere.fleet_servicer import FleetServicer
from flwr.server.superlink.linkstate.in_memory_linkstate import InMemoryLinkState
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from flwr.superlink.federation import NoOpFederationManager

from client_app import app
from fedsift.common import files
from fedsift.deploy import process, site, superlink, tickets
from fedsift.deploy.credentials import Roster
from fedsift.errors import RunError
from fedsift.protocol.transport import wrap
from tests.support.deployed import Federation, said
from tests.support.processes import Processes, until
from tests.support.runs import ROOT, cli
from tests.support.sheets import save, ward, wards
from tests.support.visits import Fleet


@pytest.fixture
def us(capsys, tmp_path):
    Path(wards(a=ward(0), b=ward(1))).rename("data")
    with Processes(tmp_path) as processes:
        yield Federation(capsys, processes, "ab")


def activate_as_an_outsider(us, name):
    key = ec.generate_private_key(ec.SECP384R1())
    authority = grpc.ssl_channel_credentials(Path("keys/coordinator/ca.crt").read_bytes())
    options = [("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(f"127.0.0.1:{us.port}", authority, options) as channel:
        signed = grpc.intercept_channel(channel, NodeAuthClientInterceptor(key, key.public_key()))
        named = Roster.read(Path("keys/coordinator/roster.json")).sites[name].encode()
        FleetStub(signed).ActivateNode(ActivateNodeRequest(public_key=named, heartbeat_interval=30))


def test_a_coordinator_outlasts_an_outsider_a_clone_a_dead_superlink_and_an_old_roster(us, capsys):
    coordinator = us.serve("--standing")
    said(coordinator, "Awaited: a, b")
    with pytest.raises(grpc.RpcError, match="the key is not the caller's"):
        activate_as_an_outsider(us, "a")

    us.visit("a")
    shutil.copytree("keys/sites/a", "clone")
    us.visit("a")
    assert us.join("a", "--once", bundle="clone").wait(300) == 0
    assert "Another device uses this site's bundle" in us.visit("a", status=2)
    until(lambda: "two devices share its bundle" in cli(capsys, "status", "out")[1])

    (link,) = psutil.Process(coordinator.pid).children()
    link.send_signal(signal.SIGKILL)
    said(coordinator, "is started again")
    us.visit("b")

    roster = Path("keys/coordinator/roster.json")
    backup = roster.read_bytes()
    us.provision("--erase", "b")
    roster.write_bytes(backup)
    said(coordinator, "The roster is from before 'b' was erased")
    until(lambda: list(Roster.read(roster).sites) == ["a"])
    assert "Traceback" not in coordinator.log.read_text()


def test_a_program_visits_again_and_again_and_waits_only_as_long_as_it_says(us):
    folder, data = Path("keys/sites/a"), Path("data/a")

    def trained_on():
        return us.outputs.summary["sites"]["a"]["n_train"]

    with site.caller(folder, data, None, {}, app, visits=True) as caller:
        with pytest.raises(RunError, match="cannot be reached"):
            caller.visit(patience=0.5)
        said(us.serve("--standing"), "Awaited: a, b")
        caller.visit()
        assert trained_on() == 42
        caller.visit()
        assert "Nothing is new" in files.read_json(folder / "store/connection.json")["state"]
        save(data / "samples.csv", ward(0, 100))
        caller.visit()
        assert trained_on() == 70
    children = [" ".join(child.cmdline()) for child in psutil.Process().children()]
    assert not any("supernode" in command for command in children)


def connect(chain, store):
    device = tickets.Tickets(Path(store))
    is_admitted = chain.admits(shown := str(device).split())
    if is_admitted:
        chain.extend(shown)
        device.taken()
    return is_admitted


def test_a_store_that_is_replaced_is_let_in_and_is_not_taken_for_a_clone():
    chain = tickets.Chain()
    assert connect(chain, "first") and connect(chain, "first") and not chain.doubt
    assert connect(chain, "second") and chain.doubt == tickets.OTHER_STORE
    assert connect(chain, "second") and not chain.doubt


def test_a_device_that_dies_before_it_hears_that_it_was_let_in_is_not_taken_for_another():
    chain = tickets.Chain()
    connect(chain, "store")
    chain.extend(str(tickets.Tickets(Path("store"))).split())
    assert connect(chain, "store") and not chain.doubt


@pytest.fixture
def state(monkeypatch):
    monkeypatch.setattr(InMemoryLinkState, "__init__", InMemoryLinkState.__init__)
    monkeypatch.setattr(superlink, "_sweep_for_ever", lambda _: None)
    superlink.mend_state()
    return InMemoryLinkState(NoOpFederationManager(), InMemoryObjectStore())


def test_the_superlinks_two_locks_cannot_be_taken_in_both_orders(state):
    taken = []
    with state.lock:
        other = threading.Thread(
            target=lambda: taken.append(state._lock_object_push_sessions.acquire(blocking=False))
        )
        other.start()
        other.join()
    assert taken == [False]


def test_a_message_that_nobody_waits_for_is_freed_once_it_has_expired(state):
    for name, created in [("old", 0.0), ("new", 4e9)]:
        metadata = Metadata(1, "", 1, 2, "", "", created, 60, "query")
        message = Message(content=wrap(name.encode()), metadata=metadata)
        state.object_store.preregister(1, get_object_tree(message))
        state.message_ins_store[message.object_id] = message
    superlink.sweep(state)
    assert list(state.message_ins_store) == [message.object_id]
    assert len(state.object_store) == 3


def test_a_held_poll_gets_a_message_that_comes_and_so_does_each_until_it_is_confirmed(
    state, monkeypatch
):
    def keep(state, message):
        state.message_ins_store[message.object_id] = message

    def poll():
        response = FleetServicer.PullMessages(servicer, PullMessagesRequest(node=node), None)
        return [message.metadata.message_id for message in response.messages_list]

    monkeypatch.setattr(FleetServicer, "PullMessages", FleetServicer.PullMessages)
    monkeypatch.setattr(InMemoryLinkState, "store_message_ins", keep)
    monkeypatch.setattr(state, "_check_stored_messages", lambda _: None)  # there is no run
    monkeypatch.setattr(state, "store_traffic", lambda *_, **__: None)
    monkeypatch.setattr(process, "POLL_SECONDS", 60)
    superlink.hold_polls()
    node = Node(node_id=2)
    servicer = SimpleNamespace(
        state_factory=SimpleNamespace(state=lambda: state),
        objectstore_factory=SimpleNamespace(store=lambda: state.object_store),
    )
    message = Message(content=wrap(b""), metadata=Metadata(1, "", 1, 2, "", "", 4e9, 60, "query"))
    vars(message.metadata)["_message_id"] = message_id = message.object_id
    state.object_store.preregister(1, get_object_tree(message))
    for object_id, part in get_all_nested_objects(message).items():
        state.object_store.put(object_id, part.deflate())

    threading.Timer(0.2, state.store_message_ins, [message]).start()
    assert poll() == [message_id]
    monkeypatch.setattr(process, "POLL_SECONDS", 0)
    assert poll() == [message_id]
    state.object_store.delete(message_id)  # as a confirmation does
    assert poll() == [] and message_id in state.message_ins_store


def test_a_busy_port_is_named(us, capsys):
    with socket.create_server(("127.0.0.1", us.port)):
        listen = f"--listen=127.0.0.1:{us.port}"
        status, _, text = cli(capsys, "serve", "keys/coordinator", listen, "--out", "out")
    assert status == 1 and f"127.0.0.1:{us.port}: address already in use" in text


@contextmanager
def full_disk(monkeypatch, under):
    sync = os.fsync

    def failing(descriptor):
        if under in str(Path(f"/proc/self/fd/{descriptor}").readlink()):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", failing)
        yield


def test_a_full_disk_at_a_site_names_the_file_and_is_no_refusal(monkeypatch, caplog, capsys):
    fleet = Fleet(wards(a=ward(0)))
    with full_disk(monkeypatch, "out-stores"):
        notice = fleet.visit("a")[-1]
        status, _, text = cli(capsys, "approve", fleet.store("a"), "0" * 24)
    assert notice.outcome == "early" and "disk is full" in notice.text
    assert "No space left on device: 'out-stores/a/" in caplog.text
    assert status == 1 and "out-stores/a/approved" in text
    assert fleet.visit("a")[-1].outcome == "served"


@pytest.mark.parametrize("unit", ["fedsift-site.service", "fedsift-visit.service"])
def test_a_unit_waits_for_no_clock_and_hides_no_python(unit):
    lines = (ROOT / "docker" / unit).read_text().splitlines()
    settings = [line for line in lines if not line.startswith("#")]
    assert not any("wait-sync" in line for line in settings)
    assert {"ProtectHome=read-only", "StateDirectoryMode=0700"} <= set(settings)

"""Runs `flower-superlink` as a child, with the changes that Flower 1.39 and bad links call for."""

import json
import os
import threading
import time
import traceback
from collections import defaultdict
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import grpc
from flwr.app import Message
from flwr.common import now
from flwr.common.constant import PUBLIC_KEY_HEADER
from flwr.proto.message_pb2 import ObjectTree
from flwr.server.superlink.fleet.grpc_rere.fleet_servicer import FleetServicer
from flwr.server.superlink.linkstate.in_memory_linkstate import InMemoryLinkState
from flwr.supercore.corestate.in_memory_corestate import InMemoryCoreState
from flwr.supercore.error import FlowerError
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.utils import get_metadata_bytes, get_metadata_str

from fedsift.deploy import process
from fedsift.deploy.tickets import Chain

_SWEEP_SECONDS = 30.0
_MOST_HELD_POLLS = 500
"""Each takes one of the Fleet API's 1,000 threads."""


def guard_activation(roster_file: Path, parent: process.Parent) -> None:
    """Let only a key's holder activate it, and say why a key is refused.

    Flower checks that the caller has signed with some key, but not that it is the one it names. And
    a dead process keeps its key in use, so the same store may take its own place over: the store's
    lock shows that that process is gone. Each change in a doubt about a key goes to the parent.
    """
    activate = FleetServicer.ActivateNode
    chains: dict[str, Chain] = defaultdict(Chain)

    def refuse(key: str, node_id: int | None, context: Any) -> Any:
        roster = json.loads(roster_file.read_bytes())
        if key in roster["sites"].values():  # and perhaps not registered yet
            context.abort(grpc.StatusCode.UNAVAILABLE, process.IN_USE if node_id else "starting")
        is_revoked = any(removal["key"] == key for removal in roster.get("removed", ()))
        cause = process.REVOKED if is_revoked else process.UNKNOWN
        return context.abort(grpc.StatusCode.FAILED_PRECONDITION, cause)

    def guarded(servicer: Any, request: Any, context: Any) -> Any:
        metadata = context.invocation_metadata()
        if get_metadata_bytes(metadata, PUBLIC_KEY_HEADER) != request.public_key:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "the key is not the caller's")
        key, state = request.public_key.decode(errors="replace"), servicer.state_factory.state()
        node_id = state.get_node_id_by_public_key(request.public_key)
        if node_id is None:
            return refuse(key, node_id, context)

        chain, shown = (
            chains[key],
            (get_metadata_str(metadata, process.TICKETS_HEADER) or "").split(),
        )
        before = chain.doubt
        try:
            if not chain.admits(shown):
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, process.SHARED)
            if chain.is_continued_by(shown):
                state.deactivate_node(node_id)
            with suppress(FlowerError):
                response = activate(servicer, request, context)
                chain.extend(shown)
                return response
            chain.has_forked = True
            return refuse(key, node_id, context)
        finally:
            if chain.doubt != before:
                parent.tell(key, chain.doubt)

    FleetServicer.ActivateNode = guarded  # type: ignore[method-assign,assignment]


def hold_polls() -> None:
    """Answer a poll when there is a message for it, so that no site sleeps while one waits."""
    pull = FleetServicer.PullMessages
    store = InMemoryLinkState.store_message_ins
    held: dict[int, threading.Event] = {}
    """By node: set once a message for it has come."""

    def store_and_wake(state: InMemoryLinkState, message: Message) -> str | None:
        message_id = store(state, message)
        if posted := held.get(message.metadata.dst_node_id):
            posted.set()
        return message_id

    def pull_or_wait(servicer: Any, request: Any, context: Any) -> Any:
        state = servicer.state_factory.state()
        node_id = request.node.node_id
        posted = held[node_id] = threading.Event()
        _offer_again(state, node_id)
        response = pull(servicer, request, context)
        should_wait = not response.messages_list and len(held) <= _MOST_HELD_POLLS
        if should_wait and posted.wait(process.POLL_SECONDS):
            response = pull(servicer, request, context)
        if held.get(node_id) is posted:
            held.pop(node_id, None)
        for tree in response.message_object_trees:
            _await_objects(state, tree)
        return response

    InMemoryLinkState.store_message_ins = store_and_wake  # type: ignore[method-assign,assignment]
    FleetServicer.PullMessages = pull_or_wait  # type: ignore[method-assign,assignment]


def _offer_again(state: InMemoryLinkState, node_id: int) -> None:
    """Offer what a node has not confirmed. It may have gone to a poll whose link had died."""
    with state.lock:
        for message_id, message in state.message_ins_store.items():
            if message.metadata.dst_node_id == node_id and message_id in state.object_store:
                message.metadata.delivered_at = ""


def _await_objects(state: InMemoryLinkState, tree: ObjectTree) -> None:
    """A message is announced just before its objects come, and asking early costs a site 1 s."""
    deadline = time.monotonic() + 1
    for node in iterate_object_tree(tree):
        while state.object_store.get(node.object_id) == b"" and time.monotonic() < deadline:
            time.sleep(0.005)


def mend_state() -> None:
    """Keep the SuperLink's state from deadlocking, and from growing.

    Flower takes the locks of its messages and of its uploads in both orders, so they become one.
    """
    initialise = InMemoryLinkState.__init__

    def initialise_mended(state: InMemoryLinkState, *arguments: Any, **options: Any) -> None:
        initialise(state, *arguments, **options)
        state._lock_object_push_sessions = state.lock
        threading.Thread(target=_sweep_for_ever, args=[state], daemon=True).start()

    InMemoryLinkState.__init__ = initialise_mended  # type: ignore[method-assign,assignment]


def sweep(state: InMemoryLinkState) -> None:
    """Free the messages and uploads that have expired. Flower frees only what is asked for."""
    with state.lock:
        moment = now()
        expired = {
            message_id
            for message_id, message in state.message_ins_store.items()
            if message.metadata.created_at + message.metadata.ttl < moment.timestamp()
        }
        for message_id in expired:
            state.object_store.delete(message_id)
            if reply_id := state.message_ins_id_to_message_res_id.get(message_id):
                state.object_store.delete(reply_id)
        state.delete_messages(expired)
        for session_id, session in list(state._object_push_sessions.items()):
            if session.expires_at < moment:
                is_broken_off = bool(session.pending_object_ids)
                state._cleanup_push_session(session_id, cleanup_messages=is_broken_off)


def _sweep_for_ever(state: InMemoryLinkState) -> None:
    while True:
        time.sleep(_SWEEP_SECONDS)
        sweep(state)


def _end_with(parent: process.Parent) -> None:
    for _ in parent.listen():
        pass
    os._exit(0)


def main() -> None:
    """The arguments are those of `flower-superlink`."""
    parent = process.Parent()
    # Tasks run in our parent, and we end with it. So none need expire, as it would in a pause.
    InMemoryCoreState._cleanup_expired_task_tokens_locked = lambda self: None  # type: ignore[method-assign]
    guard_activation(Path(os.environ[process.ROSTER]), parent)
    hold_polls()
    mend_state()
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    try:
        run_command = entry_points(group="console_scripts")["flower-superlink"].load()
        run_command()
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # Flower's other threads would keep the process alive, and deaf


if __name__ == "__main__":
    main()

"""Changes to the SuperLink of Flower 1.39, made in its own process before it starts."""

import json
import os
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
from flwr.common import now
from flwr.common.constant import PUBLIC_KEY_HEADER
from flwr.server.superlink.fleet.grpc_rere.fleet_servicer import FleetServicer
from flwr.server.superlink.linkstate.in_memory_linkstate import InMemoryLinkState
from flwr.supercore.error import FlowerError
from flwr.supercore.utils import get_metadata_bytes, get_metadata_str

from fedsift.deploy import process
from fedsift.deploy.tickets import Chain

_SWEEP_SECONDS = 30.0


def guard_activation(roster_file: Path, parent_fd: int) -> None:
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
                os.write(parent_fd, json.dumps([key, chain.doubt]).encode() + b"\n")

    FleetServicer.ActivateNode = guarded  # type: ignore[method-assign,assignment]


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

"""What a visit costs the coordinator as members multiply.

    OMP_NUM_THREADS=1 python -m benchmarks.members

The visitors answer with one real site's replies, so that thousands of visits fit on two cores. They
call on the coordinator first in this process, and then over gRPC on a real `serve --standing`.
"""

import logging
import secrets
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.app import Context, Message, RecordDict
from flwr.client.grpc_rere_client.connection import grpc_request_response
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents, pull_objects
from flwr.supercore.retry import make_simple_grpc_retry_invoker
from flwr.supercore.task_identity import TaskIdentity

from benchmarks.deployment import started
from benchmarks.tasks import print_table
from client_app import app
from fedsift import protocol
from fedsift.common.words import size
from fedsift.config.settings import DEMO, Settings
from fedsift.data.federation import open_federation
from fedsift.data.reading.arrays import write_npz
from fedsift.deploy.credentials import provision
from fedsift.deploy.embedded import EmbeddedGrid
from fedsift.deploy.process import free_port
from fedsift.protocol.transport import Roll, unwrap, wrap
from strategies import Sift
from strategies.federation.members import StandingFederation
from strategies.federation.visits import VisitScheduler

VISITS, STAGES, REAL_VISITS, AT_ONCE = 5000, 5, 180, 4


class Crowd(EmbeddedGrid):
    def __init__(self, folder: Path, members: int) -> None:
        super().__init__({})
        self.folder, self.names = folder, [f"m{index}" for index in range(members)]
        self.address = provision(folder, "127.0.0.1", free_port(), self.names, []).address
        source = open_federation(Settings.of(DEMO))
        samples = source.samples(source.names[0])
        write_npz(folder / "data.npz", replace(samples, columns={"acc": samples.columns["acc"]}))
        self._replies: dict[str, bytes] = {}
        self.roll, self._here = Roll(frozenset(self.names)), [NodeInfo()]
        self.remembered: tuple[tuple[str, str], ...] = ()

    def get_nodes(self) -> list[NodeInfo]:
        return self._here

    def abandon(self, message_id: str) -> None:
        raise AssertionError("no visit here breaks off")

    def call(self, scheduler: VisitScheduler, turn: int) -> None:
        """With new data each time: the site sends its sums, and gets and scores a new model."""
        name = self.names[turn % len(self.names)]
        self._here = [NodeInfo(node_id=2, name=name, last_activated_at=str(turn))]
        self.nodes[2] = lambda message: Message(wrap(self._answer(name, message)), reply_to=message)
        while scheduler.poll():
            pass

    def visit(self, turn: int) -> None:
        """The same, over gRPC and with the site's own key."""
        name = self.names[turn % len(self.names)]
        key: Any = load_ssh_private_key((self.folder / f"sites/{name}/site.key").read_bytes(), None)
        with grpc_request_response(
            self.address,
            False,
            make_simple_grpc_retry_invoker(),
            root_certificates=(self.folder / "coordinator/ca.crt").read_bytes(),
            authentication_keys=(key, key.public_key()),
        ) as (_, receive, send, _, _, pull, push, confirm):
            kind = ""
            while kind != protocol.Notice.message_type:
                if not (received := receive()):
                    time.sleep(0.15)
                    continue
                about = received[0].metadata
                ids = [node.object_id for node in objects.iterate_object_tree(received[1])]
                pieces = pull_objects(ids, partial(pull, about.run_id))
                message: Any = inflate_object_from_contents(about.message_id, pieces)
                message.metadata.__dict__["_message_id"] = about.message_id
                confirm(about.run_id, about.message_id)
                if (kind := about.message_type) != protocol.Notice.message_type:
                    reply = Message(wrap(self._answer(name, message)), reply_to=message)
                    reply.metadata.__dict__["_message_id"] = reply.object_id
                    wanted, session = send(reply, objects.get_object_tree(reply), 0)
                    for at, piece in objects.get_all_nested_objects(reply).items():
                        if at in wanted:
                            push(about.run_id, session, at, piece.deflate())

    def _answer(self, name: str, message: Message) -> bytes:
        kind = message.metadata.message_type
        if kind not in self._replies:
            config: Any = {
                "data": str(self.folder / "data.npz"),
                "store": str(self.folder / "store"),
            }
            self._replies[kind] = unwrap(
                app(message, Context(0, 0, config, RecordDict(), {})).content
            )
        if kind == protocol.Sign.message_type:
            sent, rng = protocol.Signatures.unpack(self._replies[kind]), np.random.default_rng()
            for contribution in sent.contributions.values():
                if signature := contribution.signature:
                    shift = rng.normal(0, 0.1, signature.vectors.shape).astype("f4")
                    signature.vectors = signature.vectors + shift
            return sent.pack()
        if kind == protocol.Describe.message_type:
            description = protocol.Description.unpack(self._replies[kind])
            profile = description.profile and description.profile.but(name=name)
            return description.but(edition=secrets.token_hex(8), profile=profile).pack()
        return self._replies[kind]

    def come(self, visits: int) -> None:
        """Each thread has its own members, so that no key is used twice at once."""

        def queue(thread: int) -> None:
            turns = range(thread, len(self.names), AT_ONCE)
            for turn in range(visits // AT_ONCE):
                self.visit(turns[turn % len(turns)])

        with ThreadPoolExecutor(AT_ONCE) as threads:
            list(threads.map(queue, range(AT_ONCE)))


def measure(folder: Path, members: int) -> Iterator[tuple[str, int, float, int]]:
    """For each stage: where, the visits so far, CPU seconds a visit, and PSS."""
    crowd, out, turns = Crowd(folder, members), folder / "out", count()
    scheduler = VisitScheduler(StandingFederation(Sift({}), out), crowd)
    per_stage = min(VISITS // STAGES, 10 * members)
    for turn in islice(turns, 2 * members if members < per_stage else members):
        crowd.call(scheduler, turn)
    for stage in range(1, 1 + (STAGES if members >= per_stage else 1)):
        before = time.process_time()
        for turn in islice(turns, per_stage):
            crowd.call(scheduler, turn)
        seconds = (time.process_time() - before) / per_stage
        yield "in one process", stage * per_stage, seconds, psutil.Process().memory_full_info().pss
    (out / "summary.json").unlink()
    where = "--listen", crowd.address, "--out", out
    with started(folder, "fedsift", "serve", folder, "--standing", *where) as serve:
        while not (out / "summary.json").exists():
            time.sleep(0.2)
        both = [serve, *serve.children()]
        for stage in range(1, 2 + (members >= per_stage)):
            before = _cpu(both)
            crowd.come(REAL_VISITS)
            seconds, memory = _cpu(both) - before, sum(p.memory_full_info().pss for p in both)
            yield "`serve` and its SuperLink", stage * REAL_VISITS, seconds / REAL_VISITS, memory


def _cpu(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def rows(folder: Path) -> Iterator[list[object]]:
    few: dict[str, float] = {}
    for members in (10, 1000):
        for where, visits, seconds, memory in measure(folder / str(members), members):
            ratio = seconds / few.setdefault(where, seconds)
            yield [where, members, visits, f"{seconds:.3f}", f"{ratio:.2f}", size(memory)]


if __name__ == "__main__":
    logging.disable(logging.INFO)
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    with tempfile.TemporaryDirectory() as scratch:
        header = ["", "members", "visits so far", "CPU seconds a visit", "against 10", "PSS"]
        print_table(header, rows(Path(scratch)))

"""What a visit costs the coordinator as members multiply: python -m benchmarks.members

`serve --standing` and its SuperLink are real. The visitors speak gRPC with keys of their own, but
answer with one real site's replies, so that thousands of visits fit on two cores.
"""

import logging
import os
import secrets
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.app import Context, Message, RecordDict
from flwr.client.grpc_rere_client.connection import grpc_request_response
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents, pull_objects
from flwr.supercore.retry import make_simple_grpc_retry_invoker
from flwr.supercore.task_identity import TaskIdentity

from benchmarks.deployment import started
from benchmarks.tasks import print_table
from client_app import app
from fedsift import files, protocol
from fedsift.data.arrays import write_npz
from fedsift.data.federation import open_federation
from fedsift.deploy.credentials import provision
from fedsift.deploy.process import free_port
from fedsift.report.words import size
from fedsift.settings import DEMO, Settings
from fedsift.transport import unwrap, wrap

TIMED, VISITS, AT_ONCE = 500, 5000, 4


class Crowd:
    def __init__(self, folder: Path, members: int) -> None:
        self.folder, self.names = folder, [f"m{index}" for index in range(members)]
        self.address = provision(folder, "127.0.0.1", free_port(), self.names, []).address
        source = open_federation(Settings.of(DEMO))
        samples = source.samples(source.names[0])
        write_npz(folder / "data.npz", replace(samples, columns={"acc": samples.columns["acc"]}))
        self._replies: dict[str, bytes] = {}

    def visit(self, turn: int) -> None:
        """With new data each time: the site sends its sums, and gets and scores a new model."""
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
                if not (found := receive()):
                    time.sleep(0.15)
                    continue
                about = found[0].metadata
                ids = [each.object_id for each in objects.iterate_object_tree(found[1])]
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
            own: Any = {"data": str(self.folder / "data.npz"), "store": str(self.folder / "store")}
            self._replies[kind] = unwrap(app(message, Context(0, 0, own, RecordDict(), {})).content)
        if kind == protocol.Contribute.message_type:
            sent, rng = protocol.Signatures.unpack(self._replies[kind]), np.random.default_rng()
            for each in sent.signatures.values():
                each.vectors = each.vectors + rng.normal(0, 0.1, each.vectors.shape).astype("f4")
            return sent.pack()
        if kind == protocol.Greet.message_type:
            greeting = protocol.Greeting.unpack(self._replies[kind])
            site = greeting.description and greeting.description.but(name=name)
            return greeting.but(edition=secrets.token_hex(8), description=site).pack()
        return self._replies[kind]

    def come(self, count: int) -> None:
        """Each thread has its own members, so that no key is used twice at once."""

        def queue(thread: int) -> None:
            own = range(thread, len(self.names), AT_ONCE)
            for turn in range(count // AT_ONCE):
                self.visit(own[turn % len(own)])

        with ThreadPoolExecutor(AT_ONCE) as threads:
            list(threads.map(queue, range(AT_ONCE)))


def measure(folder: Path, members: int, stages: int) -> Iterator[tuple[int, float, int]]:
    """For each stage: visits so far, CPU seconds a visit, and PSS, of both processes."""
    crowd, out = Crowd(folder, members), folder / "out"
    where = "--listen", crowd.address, "--out", out
    with started(folder, "fedsift", "serve", folder, "--standing", *where) as serve:
        while not (out / "summary.json").exists():
            time.sleep(0.2)
        both = [serve, *serve.children()]
        crowd.visit(0)
        crowd.come(max(members, 20))
        for _ in range(stages):
            before = _cpu(both)
            crowd.come(TIMED)
            visits = files.read_json(out / "summary.json")["standing"]["visits"]
            yield visits, (_cpu(both) - before) / TIMED, sum(p.memory_full_info().pss for p in both)


def _cpu(processes: list[psutil.Process]) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in processes)


def rows(folder: Path) -> Iterator[list[object]]:
    few = 0.0
    for members, stages in ((10, 1), (1000, -(-VISITS // TIMED))):
        for visits, seconds, memory in measure(folder / str(members), members, stages):
            few = few or seconds
            yield [members, visits, f"{seconds:.3f}", f"{seconds / few:.2f}", size(memory)]


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"  # or threads that spin are counted as work
    logging.disable(logging.INFO)
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    with tempfile.TemporaryDirectory() as scratch:
        header = ["members", "visits so far", "CPU seconds a visit", "against 10", "PSS"]
        print_table(header, rows(Path(scratch)))

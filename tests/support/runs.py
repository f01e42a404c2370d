"""Running studies in this process, with a hand on the messages."""

import csv
import json
import sys
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest
from flwr.app import Message

from fedsift.cli import main
from fedsift.data.federation import forget
from fedsift.deploy.embedded import EmbeddedGrid, run_embedded, simulated_nodes
from fedsift.errors import UserError
from fedsift.protocol import REQUESTS
from fedsift.protocol.transport import unwrap, wrap
from fedsift.storage import records
from fedsift.storage.checkpoint import Checkpoint
from fedsift.storage.models import open_model

ROOT = Path(__file__).parents[2]
TINY = "tests.support.models:embedder"
_numbers = count()


@dataclass
class Outputs:
    out: Path

    @property
    def summary(self):
        return json.loads((self.out / "summary.json").read_text())

    @property
    def history(self):
        return [json.loads(line) for line in (self.out / "history.jsonl").read_text().splitlines()]

    @property
    def groups(self):
        return json.loads((self.out / "groups.json").read_text())["modalities"]

    @property
    def troubles(self):
        return [trouble for entry in self.history for trouble in entry["troubles"]]

    @property
    def state(self):
        return records.load(self.out / "checkpoint", Checkpoint)

    def weights(self, site, part="acc"):
        """Those of a site's final model."""
        return open_model(self.out / "sites" / site / "model").origin.weights[part]

    def ledger(self, **wanted):
        rows = csv.DictReader((self.out / "ledger.csv").read_text().splitlines())
        return [row for row in rows if all(row[key] == str(v) for key, v in wanted.items())]

    def bytes(self, way, **wanted):
        return sum(int(row[f"bytes_{way}"]) for row in self.ledger(**wanted))


def run(data, config=None, *, grid=EmbeddedGrid, owners=(), **settings):
    """`grid` makes a Grid from the nodes, and may meddle with them first."""
    named = {key.replace("_", "-"): value for key, value in settings.items()}
    config = {"data": data, "out": f"out-{next(_numbers)}", "rounds": 2} | (config or {}) | named
    config |= {key: str(config[key]) for key in ("data", "out")}
    forget()
    run_embedded(config, grid(simulated_nodes(config, "client_app:app", owners)), "server_app:app")
    return Outputs(Path(config["out"]).absolute())


def deployed(data):
    """Owners' settings that make each simulated site a real one, with its store in `stores`."""
    return [{"data": str(p), "store": f"stores/{p.stem}"} for p in sorted(Path(data).iterdir())]


def request_in(message):
    kind = next(kind for kind in REQUESTS if kind.message_type == message.metadata.message_type)
    return kind.unpack(unwrap(message.content))


def meddling(meddle, only=None):
    """A grid in which `meddle(request, answer)` gives each reply: bytes, a record or None.

    `answer()` gives the site's own reply, as bytes. `only` picks a site by its position.
    """

    def grid(nodes):
        def wrapped(node):
            def handle(message):
                def answer():
                    if (own := node(message)).has_error():
                        raise UserError(own.error.reason)
                    return unwrap(own.content)

                reply = meddle(request_in(message), answer)
                if reply is None:
                    return None
                return Message(
                    wrap(reply if isinstance(reply, bytes) else reply.pack()), reply_to=message
                )

            return handle

        every = enumerate(nodes.items())
        return EmbeddedGrid({i: wrapped(n) if only in (None, at) else n for at, (i, n) in every})

    return grid


def cli_main(*arguments):
    """The exit status of the `fedsift` command."""
    forget()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", ["fedsift", *map(str, arguments)])
        patch.setattr(sys, "path", [*sys.path])
        main()
    return ended.value.code


def cli(capsys, *arguments):
    """Exit status, stdout and stderr of the `fedsift` command."""
    capsys.readouterr()
    return cli_main(*arguments), *capsys.readouterr()

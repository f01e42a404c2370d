"""A deployed study: one run, or a standing federation."""

import logging
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid

from fedsift.api.studies import out_folder
from fedsift.common.references import resolve
from fedsift.common.words import some
from fedsift.config.study import Study
from fedsift.deploy.coordinator import coordinate
from fedsift.deploy.credentials import Roster, Served
from fedsift.errors import UserError
from server_app.catalogue import configure
from strategies.federation import visits
from strategies.federation.founding import check_classes_listed
from strategies.federation.members import standing_terms

log = logging.getLogger("fedsift")


def run(credentials: Path, study: Study, listen: str | None) -> Path:
    """Coordinate one run, and return its output folder."""
    roster = Roster.read(credentials / "roster.json")
    out = out_folder(study.config, "run")
    if not roster.sites:
        raise UserError(f"{credentials} has no sites. Add some with `fedsift provision --site`.")
    terms = configure(study.config).run_terms()
    check_classes_listed(terms)
    signed = roster.endorsed(credentials.parent / "authority.key").endorsements
    if terms.masked and (unsigned := sorted(roster.sites.keys() - signed.keys())):
        log.warning(
            "The authority has not signed the keys of %s, so only sites that list them in `peers`"
            " will sum with them. Run `fedsift provision DIR` where authority.key is.",
            some(unsigned),
        )
    sites = len(roster.sites) if study.config["sites"] == "auto" else study.config["sites"]
    app = resolve(study.server_app)
    config = study.config | {"out": str(out), "sites": sites}

    def go_on(grid: Grid, context: Context) -> None:
        Served.add(credentials, out)
        context.run_config = dict(config)
        config["resume"] = True  # should the SuperLink be started again
        app(grid, context)

    coordinate(credentials, study, listen, go_on)
    return out


def stand(credentials: Path, study: Study, listen: str | None) -> None:
    """Serve visits until stopped, going on from whatever the output folder holds."""
    strategy = configure(study.config)
    standing_terms(strategy)  # to refuse it before listening
    out = out_folder(study.config | {"resume": True}, "standing")

    def serve(grid: Grid, _: Context) -> None:
        Served.add(credentials, out)
        visits.serve(strategy, grid, out)

    coordinate(credentials, study, listen, serve)

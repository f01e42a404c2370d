"""A deployed study: one run, or a standing federation."""

from pathlib import Path
from typing import NoReturn

from fedsift.api.studies import out_folder
from fedsift.deploy.coordinator import listening
from fedsift.deploy.credentials import Roster, Served
from fedsift.errors import UserError
from fedsift.references import resolve
from fedsift.study import Study
from server_app.catalogue import configure
from strategies.standing import desk
from strategies.standing.federation import check_fits


def run(credentials: Path, study: Study, listen: str | None) -> Path:
    """Returns the output folder."""
    roster, out = Roster.read(credentials / "roster.json"), out_folder(study.config, "run")
    if not roster.sites:
        raise UserError(f"{credentials} has no sites. Add some with `fedsift provision --site`.")
    sites = len(roster.sites) if study.config["sites"] == "auto" else study.config["sites"]
    app = resolve(study.server_app)
    with listening(credentials, study, listen) as (grid, context):
        Served.add(credentials, out)
        context.run_config = study.config | {"out": str(out), "sites": sites}
        app(grid, context)
    return out


def stand(credentials: Path, study: Study, listen: str | None) -> NoReturn:
    """It goes on from whatever its folder holds."""
    check_fits(strategy := configure(study.config))
    out = out_folder(study.config | {"resume": True}, "standing")
    with listening(credentials, study, listen) as (grid, _):
        Served.add(credentials, out)
        desk.serve(strategy, grid, out)

"""A deployed study: one run, or a standing federation."""

import logging
from pathlib import Path
from typing import NoReturn

from fedsift.api.studies import out_folder
from fedsift.common.references import resolve
from fedsift.common.words import some
from fedsift.config.settings import Settings
from fedsift.config.study import Study
from fedsift.deploy.coordinator import listening
from fedsift.deploy.credentials import Roster, Served
from fedsift.errors import UserError
from server_app.catalogue import configure
from strategies.sift.summed.run import CLASSES_NEEDED
from strategies.standing import desk
from strategies.standing.federation import check_fits

log = logging.getLogger("fedsift")


def run(credentials: Path, study: Study, listen: str | None) -> Path:
    """Returns the output folder."""
    roster, out = Roster.read(credentials / "roster.json"), out_folder(study.config, "run")
    if not roster.sites:
        raise UserError(f"{credentials} has no sites. Add some with `fedsift provision --site`.")
    settings = Settings.of(study.config)
    if settings.epsilon != "none" and not settings.classes:
        raise UserError(CLASSES_NEEDED)
    signed = roster.endorsed(credentials.parent / "authority.key").endorsements
    if settings.secure_sum and (unsigned := sorted(roster.sites.keys() - signed.keys())):
        log.warning(
            "The authority has not signed the keys of %s, so only sites that list them in `peers`"
            " will sum with them. Run `fedsift provision DIR` where authority.key is.",
            some(unsigned),
        )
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

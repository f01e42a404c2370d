"""`fedsift preview`, `fedsift approve` and `fedsift keygen`: what a site's owner does offline."""

import shlex
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from fedsift.common import files
from fedsift.config.study import overrides
from fedsift.errors import UserError
from fedsift.values import Terms

Store = Annotated[Path, typer.Argument(metavar="STORE", help="A site's store, or its bundle.")]


def preview(
    source: Annotated[
        Path, typer.Argument(metavar="STORE|STUDY", help="A store that holds a study, or a study.")
    ],
    data: Annotated[Path, typer.Option(metavar="PATH", help="This site's data.")],
    sets: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="As for `join`.")
    ] = None,
    full: Annotated[
        bool, typer.Option("--full", help="Add every number, and the whole terms.")
    ] = False,
    standing: Annotated[
        bool, typer.Option("--standing", help="The STUDY will be served with --standing.")
    ] = False,
) -> None:
    """Show what a study would have this site send, and of how many patients. It sends nothing."""
    from client_app import consent
    from client_app.home import deployed_home
    from client_app.preview import Preview
    from client_app.preview_page import Page
    from fedsift.api.studies import proposal
    from fedsift.storage import records
    from fedsift.storage.site import study_id

    node = {**overrides(sets or []), "data": str(data)}
    store = _store_in(source)
    if (source / "pyproject.toml").exists():
        terms, place = proposal(source, standing), "STORE"
    elif held := consent.held(store):
        terms, place = records.load(held[0], Terms), shlex.quote(str(store))
        if (store / "connection.json").exists():
            node["name"] = files.read_json(store / "connection.json")["name"]
    else:
        raise UserError(f"{source} is no study, and holds none. Run `join --set hold=true` first.")
    with tempfile.TemporaryDirectory() as scratch:
        print(Page(Preview(deployed_home(node), terms, Path(scratch)), full))
    print(f"To agree: fedsift approve {place} {study_id(terms)}")


def approve(
    store: Store, study: Annotated[str, typer.Argument(metavar="ID", help="From `preview`.")]
) -> None:
    """Let a site that holds new studies answer this one."""
    from client_app import consent

    if not store.is_dir():
        raise UserError(f"{store} is no folder. Give the site's store, or its bundle.")
    consent.approve(_store_in(store), study, store if (store / "ca.crt").exists() else None)
    print(f"Approved. To take that back, delete {_store_in(store) / 'approved' / study}")


def keygen(
    folder: Annotated[Path, typer.Argument(metavar="BUNDLE", help="Where the key is to be kept.")],
) -> None:
    """Make a site's key at the site, so that no one else ever sees it."""
    from fedsift.deploy.credentials import make_key
    from fedsift.privacy.identity import fingerprint

    public = make_key(folder)
    print(f"Send {folder / 'site.pub'} to whoever runs `provision`. Keep site.key here.")
    print(f"Its fingerprint is {fingerprint(public)}")


def _store_in(folder: Path) -> Path:
    return folder / "store" if (folder / "site.json").exists() else folder

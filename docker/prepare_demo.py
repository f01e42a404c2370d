"""Fills the compose demo's volumes on first start: credentials, and each site's own recordings."""

import shutil
import tempfile
from pathlib import Path

from fedsift.config.settings import DEMO, Settings
from fedsift.data.federation import open_federation
from fedsift.data.reading.arrays import write_npz
from fedsift.deploy.compose import IMAGE_USER
from fedsift.deploy.credentials import bundle_folder, provision

VOLUMES = Path("/volumes")


def main() -> None:
    Path("/out").chmod(0o777)  # Docker made it as root; the coordinator and you both write there
    ready = VOLUMES / "coordinator" / "ready"
    if ready.exists():
        return
    names = [path.name for path in (VOLUMES / "sites").iterdir()]
    federation = open_federation(Settings.of(DEMO))
    with tempfile.TemporaryDirectory() as scratch:  # the authority's key is not kept
        provision(Path(scratch), "coordinator", None, names, [])
        for name in names:
            write_npz(bundle_folder(Path(scratch), name) / "data.npz", federation.samples(name))
        for folder in ("coordinator", "sites"):
            shutil.copytree(Path(scratch) / folder, VOLUMES / folder, dirs_exist_ok=True)
    for key in VOLUMES.rglob("*.key"):
        shutil.chown(key, IMAGE_USER, IMAGE_USER)
    ready.touch()


if __name__ == "__main__":
    main()

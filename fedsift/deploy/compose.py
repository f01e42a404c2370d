"""A compose file that runs a study on one machine, with a container for each site."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from fedsift.common import files
from fedsift.config.settings import Layout
from fedsift.config.study import Study
from fedsift.deploy.credentials import Roster, bundle_folder

IMAGE_USER = 10001


def write_compose(
    folder: Path, roster: Roster, data: Mapping[str, Path], study: Study, image: str
) -> Path:
    """Containers run as the user who provisions, so that they can read the keys; never as root."""
    folder = folder.resolve()
    user, group = (os.getuid(), os.getgid()) if os.getuid() else (IMAGE_USER, IMAGE_USER)

    def service(
        command: list[str], state: Path, healthy: str, read: dict[str, Path]
    ) -> dict[str, Any]:
        state.mkdir(parents=True, exist_ok=True)
        if not os.getuid():
            for path in [state, *read["/keys"].glob("*.key")]:
                os.chown(path, user, group)
        mounts = [(state, "/state", False), *((path, at, True) for at, path in read.items())]
        return {
            "image": image,
            "user": f"{user}:{group}",
            "command": [word.replace("$", "$$") for word in command],
            "restart": "on-failure:5",
            "init": True,
            "cap_drop": ["ALL"],
            "healthcheck": {
                "test": ["CMD", "grep", "-qE", healthy, "/proc/net/tcp", "/proc/net/tcp6"],
                "interval": "10s",
                "start_period": "60s",
            },
            "volumes": [
                # Compose would read a `$` in a path as a variable.
                {
                    "type": "bind",
                    "source": str(path.resolve()).replace("$", "$$"),
                    "target": at,
                    "read_only": fixed,
                }
                for path, at, fixed in mounts
            ],
        }

    # The user owns the study and every site, so the sites read and run what the study says.
    named = {k: str(v) for k, v in study.config.items() if k.endswith(("embedder", "encoder"))}
    local = {key: Path(name) for key, name in named.items() if Path(name).is_absolute()}
    layout = {key: study.config.get(key, about.default) for key, about in Layout.keys().items()}
    owners = [f"--set={k}={v}" for k, v in layout.items() if v != Layout.keys()[k].default]
    owners += ["--set=allow-code=true"] * bool(study.site_code())
    models = {f"/models/{key}": path for key, path in local.items()}

    serve = ["serve", "/keys", "/study", "--out", "/state", "--resume"]
    serve += [f"--set={key}=/models/{key}" for key in local]
    shown = {
        "/keys": folder / "coordinator",
        "/study/pyproject.toml": study.folder / "pyproject.toml",
    }
    shown |= {f"/study/{path.name}": path for path in sorted(study.folder.glob("*.py"))}
    services = {
        roster.host: service(serve, folder / "out", f":{roster.port:04X} 0+:0000 0A", shown)
    }
    for number, name in enumerate(sorted(set(roster.sites) & set(data)), 1):
        inside = "/data" if data[name].is_dir() else "/data.npz"
        slug = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:40]
        services[f"site-{number}-{slug}".rstrip("-")] = service(
            ["join", "/keys", "--data", inside, "--store", "/state", *owners],
            folder / "stores" / files.folder_name(name),
            f":{roster.port:04X} 01 ",
            {"/keys": bundle_folder(folder, name), inside: data[name], **models},
        )
    files.write(folder / "compose.yaml", yaml.safe_dump({"services": services}, sort_keys=False))
    return folder / "compose.yaml"

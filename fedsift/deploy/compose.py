"""A compose file that runs a study on one machine, with a container for each site."""

import os
import re
import sys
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
    """Write compose.yaml beside the credentials, for the sites on the roster that have `data`."""
    folder = folder.resolve()
    local_models = {
        key: Path(str(value))
        for key, value in study.config.items()
        if key.endswith(("embedder", "encoder")) and Path(str(value)).is_absolute()
    }
    serve = ["serve", "/keys", "/study", "--out", "/state", "--resume"]
    serve += [f"--set={key}=/models/{key}" for key in local_models]
    mounts = {
        "/keys": folder / "coordinator",
        "/study/pyproject.toml": study.folder / "pyproject.toml",
    }
    mounts |= {f"/study/{path.name}": path for path in sorted(study.folder.glob("*.py"))}
    listening = f":{roster.port:04X} 0+:0000 0A"
    services = {roster.host: _service(image, serve, folder / "out", mounts, listening)}

    connected = f":{roster.port:04X} 01 "
    for number, name in enumerate(sorted(set(roster.sites) & set(data)), 1):
        data_target = "/data" if data[name].is_dir() else f"/data{data[name].suffix.lower()}"
        join = ["join", "/keys", "--data", data_target, "--store", "/state", *_owner_flags(study)]
        store = folder / "stores" / files.folder_name(name)
        mounts = {"/keys": bundle_folder(folder, name), data_target: data[name]}
        mounts |= {f"/models/{key}": path for key, path in local_models.items()}
        slug = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:40]
        service_name = f"site-{number}-{slug}".rstrip("-")
        services[service_name] = _service(image, join, store, mounts, connected)
    compose_file = folder / "compose.yaml"
    files.write(compose_file, yaml.safe_dump({"services": services}, sort_keys=False))
    return compose_file


def _owner_flags(study: Study) -> list[str]:
    """Flags that let a site read and run what the study says, since one user owns them all."""
    flags = []
    for key, field in Layout.keys().items():
        value = study.config.get(key, field.default)
        if value != field.default:
            flags.append(f"--set={key}={value}")
    if study.site_code():
        flags.append("--set=allow-code=true")
    return flags


def _service(
    image: str, command: list[str], state: Path, mounts: dict[str, Path], socket_pattern: str
) -> dict[str, Any]:
    """Describe one container, and make its `state` folder. All other mounts are read-only.

    It runs as the user who provisions, so that it can read the keys, but never as root. It is
    healthy while a line of /proc/net/tcp matches `socket_pattern`.
    """
    state.mkdir(parents=True, exist_ok=True)
    user = group = IMAGE_USER  # on Windows, files have no such owner
    if sys.platform != "win32":
        user, group = os.getuid(), os.getgid()
    if user == 0:
        user = group = IMAGE_USER
        for path in [state, *mounts["/keys"].glob("*.key")]:
            os.chown(path, user, group)
    volumes = [
        {
            "type": "bind",
            "source": _escape(str(source.resolve())),
            "target": target,
            "read_only": target != "/state",
        }
        for target, source in {"/state": state, **mounts}.items()
    ]
    return {
        "image": image,
        "user": f"{user}:{group}",
        "command": [_escape(word) for word in command],
        "restart": "on-failure:5",
        "init": True,
        "cap_drop": ["ALL"],
        "healthcheck": {
            "test": ["CMD", "grep", "-qE", socket_pattern, "/proc/net/tcp", "/proc/net/tcp6"],
            "interval": "10s",
            "start_period": "60s",
        },
        "volumes": volumes,
    }


def _escape(text: str) -> str:
    """Keep Compose from reading a `$` as the start of a variable."""
    return text.replace("$", "$$")

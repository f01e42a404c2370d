"""An erasure's receipt, and the seal under which sites remember it for the coordinator.

The roster, the output folder and every site that has visited since each remember an erasure, so
that restoring a backup of one or two of them does not undo it. A site can neither read nor make a
sealed erasure.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from fedsift.common import files
from fedsift.protocol.transport import Erased, Roll
from fedsift.storage.standing import Erasure, StandingMember


def sealed(roll: Roll) -> list[bytes]:
    return [_cipher(roll).encrypt(json.dumps(erased).encode(), None) for erased in roll.erasures]


def unsealed(seals: Iterable[bytes], roll: Roll) -> Iterator[Erased]:
    """The erasures among these that this coordinator has sealed."""
    for seal in seals:
        with suppress(InvalidTag, ValueError):
            name, requested = json.loads(_cipher(roll).decrypt(seal, None))
            yield name, requested


def _cipher(roll: Roll) -> AESSIV:
    return AESSIV(hashlib.sha256(b"fedsift erasures " + roll.secret).digest())


def receipt_path(out: Path, site: str) -> Path:
    return out / "erasures" / f"{files.folder_name(site)}.json"


def receipt(erasure: Erasure, members: Mapping[str, StandingMember], roll: Roll) -> dict[str, Any]:
    """A site's model counts as behind until the coordinator has seen it made after the erasure."""
    gone = dict(roll.erasures).keys() - roll.sites
    epochs = dict.fromkeys(set(erasure.holders) - gone, -1)
    epochs |= {name: member.epoch for name, member in members.items() if member.epoch is not None}

    def models_from_before(step: int) -> list[str]:
        begun = erasure.epochs[step] if step < len(erasure.epochs) else math.inf
        return sorted(name for name, epoch in epochs.items() if epoch < begun)

    with_old_scales = models_from_before(1)
    return {
        "site": erasure.site,
        "requested": erasure.requested,
        "sums_removed": erasure.removed,
        "scales_replaced": erasure.rescaled or None,
        "models_with_its_sums": models_from_before(0),
        "models_with_old_scales": with_old_scales,
        "complete": bool(erasure.rescaled) and not with_old_scales,
    }

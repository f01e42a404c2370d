"""A certificate authority, the coordinator's certificate, a key per site, and the roster.

DIR/authority.key    signs the coordinator's certificate, and each site's public key
DIR/coordinator/     ca.crt, server.crt, server.key, roster.json, served.json
DIR/sites/NAME/      a site's bundle: ca.crt, site.json, and site.key unless the site made it
"""

import ipaddress
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as form
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from pydantic import Field

from fedsift import limits
from fedsift.common import files
from fedsift.common.records import Record
from fedsift.errors import UserError, nearest
from fedsift.privacy import identity
from fedsift.protocol.transport import Roll
from fedsift.values import Credential

YEARS = 10


class Document(Record):
    format: int = files.FORMAT

    def write(self, path: Path) -> None:
        files.write(path, self.model_dump_json(indent=1) + "\n")

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
            files.check_format(path, content["format"], cls.model_fields["format"].default)
            return cls.model_validate(content)
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(
                f"{path} is missing or damaged. Give a folder that `fedsift provision` made."
            ) from None


class Removal(Record):
    name: str
    key: str
    time: str
    erase: bool


class Roster(Document):
    format: int = 2
    host: str
    port: Annotated[int, Field(ge=1, le=65535)]
    sites: dict[str, str] = {}
    """Each site's public key, as PEM."""
    removed: list[Removal] = []
    """Format 1 kept no record of them."""
    endorsements: dict[str, str] = {}
    """For each site, the authority's signature on its name and key, in hex."""

    def endorsed(self, authority_file: Path) -> Self:
        """With every site's key signed, if the authority's key is at hand."""
        kept = {name: each for name, each in self.endorsements.items() if name in self.sites}
        if len(kept) < len(self.sites) and os.access(authority_file, os.R_OK):
            authority = _authority(authority_file)
            for name in self.sites.keys() - kept.keys():
                kept[name] = identity.endorsement(authority, name, self.sites[name]).hex()
        return self.but(endorsements=kept)

    def roll(self) -> Roll:
        revoked = frozenset(each.name for each in self.removed) - set(self.sites)
        erasures = tuple((each.name, each.time) for each in self.removed if each.erase)
        credentials = {
            name: Credential(key=key, endorsement=bytes.fromhex(self.endorsements.get(name, "")))
            for name, key in self.sites.items()
        }
        return Roll(frozenset(self.sites), revoked, erasures, credentials)

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Bundle(Document):
    name: str
    coordinator: str


class Served(Document):
    """The output folders of `serve`, in which an erasure must look."""

    folders: list[str] = []

    @classmethod
    def of(cls, credentials: Path) -> "Served":
        path = credentials / "served.json"
        return cls.read(path) if path.exists() else cls()

    @classmethod
    def add(cls, credentials: Path, out: Path) -> None:
        with suppress(OSError, UserError):  # a container may have the credentials read-only
            kept = [each for each in cls.of(credentials).folders if Path(each).exists()]
            cls(folders=sorted({*kept, str(out.resolve())})).write(credentials / "served.json")


def provision(
    folder: Path,
    host: str | None,
    port: int | None,
    add: Sequence[str],
    revoke: Sequence[str],
    erase: Sequence[str] = (),
    keys: Mapping[str, str] | None = None,
) -> Roster:
    """Make what is missing and change only what is asked: other sites' bundles stay valid.

    `keys` are the public keys of sites that have made their own.
    """
    keys = keys or {}
    path = folder / "coordinator" / "roster.json"
    if path.exists():
        roster = Roster.read(path)
        if host not in (None, roster.host) or port not in (None, roster.port):
            raise UserError(
                f"{folder} was made for {roster.address}. Use a new folder for another."
            )
    elif host is None:
        raise UserError(f"{folder} is new. Give --host, the name or address that sites will dial.")
    else:
        roster = Roster(host=host, port=port or 9092)
    former = {each.name for each in roster.removed}
    for name in [*revoke, *erase]:
        was_one = name in erase and (name in former or bundle_folder(folder, name).exists())
        if name not in roster.sites and not was_one:
            hint = f" Did you mean '{nearest(name, roster.sites)}'?" if roster.sites else ""
            raise UserError(f"The roster has no site '{name}'.{hint}")
    for name in add:
        if not name.strip() or name != name.strip() or len(name) > limits.NAME_LENGTH:
            raise UserError(
                f"'{name}' cannot name a site. Use 1 to 200 characters, with no padding."
            )
    staying = {n: key for n, key in roster.sites.items() if n not in [*revoke, *erase]}
    taken = {each.key: "a site that was revoked" for each in roster.removed}
    for name, key in [*staying.items(), *keys.items()]:
        if staying.get(name, key) != key:
            raise UserError(f"Site '{name}' has another key. To replace it, add --revoke for it.")
        if (owner := taken.setdefault(key, f"'{name}'")) != f"'{name}'":
            raise UserError(f"The key for '{name}' is that of {owner}. Run `fedsift keygen` anew.")

    if not (path.parent / "server.crt").exists():
        _certify(folder, roster.host)
    for name in dict.fromkeys([*revoke, *erase]):
        key = roster.sites.pop(name, "")
        roster.endorsements.pop(name, None)
        if key or not {each.name: each.erase for each in roster.removed}.get(name):
            time = datetime.now(UTC).isoformat(timespec="milliseconds")
            roster.removed.append(Removal(name=name, key=key, time=time, erase=name in erase))
    for name in add:
        if name not in roster.sites:
            roster.sites[name] = _make_bundle(folder, name, roster.address, keys.get(name))
    roster.endorsed(folder / "authority.key").but(format=2).write(path)
    return roster


def bundle_folder(folder: Path, name: str) -> Path:
    return folder / "sites" / files.folder_name(name)


def make_key(bundle: Path) -> str:
    """The public key. A key that is there already is kept."""
    if not (path := bundle / "site.key").exists():
        _write_key(path, ec.generate_private_key(ec.SECP384R1()), form.PrivateFormat.OpenSSH)
    public = identity.public_text(identity.private_key(bundle).public_key())
    files.write(bundle / "site.pub", public)
    return public


def read_public_key(path: Path) -> str:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "PRIVATE KEY" in text:
        raise UserError(f"{path} is a private key, which must stay at its site. Give site.pub.")
    try:
        return identity.public_text(identity.public_key(text))
    except ValueError:
        raise UserError(f"{path} is no site's key. Give the site.pub that `keygen` made.") from None


def _make_bundle(folder: Path, name: str, address: str, public: str | None) -> str:
    bundle = bundle_folder(folder, name)
    for old in ("site.key", "site.pub"):
        (bundle / old).unlink(missing_ok=True)
    files.write(bundle / "ca.crt", (folder / "coordinator" / "ca.crt").read_bytes())
    Bundle(name=name, coordinator=address).write(bundle / "site.json")
    return public or make_key(bundle)


def _authority(path: Path) -> ec.EllipticCurvePrivateKey:
    authority = form.load_pem_private_key(path.read_bytes(), None)
    assert isinstance(authority, ec.EllipticCurvePrivateKey)
    return authority


def _certify(folder: Path, host: str) -> None:
    """Our own process reaches the SuperLink on 127.0.0.1, so the certificate names that too."""
    try:
        names = [_subject(each) for each in dict.fromkeys([host, "127.0.0.1", "localhost"])]
    except ValueError:
        raise UserError(f"'{host}' is no host name or address. Give it without a port.") from None
    authority_path, coordinator = folder / "authority.key", folder / "coordinator"
    if (coordinator / "ca.crt").exists():
        authority = _authority(authority_path)
    else:
        authority = ec.generate_private_key(ec.SECP384R1())
        _write_key(authority_path, authority, form.PrivateFormat.PKCS8)
        signs = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        own = [x509.BasicConstraints(ca=True, path_length=0), signs]
        files.write(coordinator / "ca.crt", _certificate("authority", authority, authority, own))
    key = ec.generate_private_key(ec.SECP384R1())
    _write_key(coordinator / "server.key", key, form.PrivateFormat.PKCS8)
    serves = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    own = [x509.BasicConstraints(False, None), x509.SubjectAlternativeName(names), serves]
    files.write(coordinator / "server.crt", _certificate("coordinator", key, authority, own))


def _subject(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not host.replace("-", "").replace(".", "").isalnum():
            raise
        return x509.DNSName(host)


def _certificate(
    role: str,
    key: ec.EllipticCurvePrivateKey,
    authority: ec.EllipticCurvePrivateKey,
    extensions: Sequence[x509.ExtensionType],
) -> bytes:
    def name(role: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"fedsift {role}")])

    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=name("authority"),
        subject_name=name(role),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=365 * YEARS),
    )
    identifiers = [
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()),
    ]
    for extension in [*extensions, *identifiers]:
        critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        builder = builder.add_extension(extension, critical)
    return builder.sign(authority, hashes.SHA384()).public_bytes(form.Encoding.PEM)


def _write_key(path: Path, key: ec.EllipticCurvePrivateKey, layout: form.PrivateFormat) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    before = os.umask(0o077)
    try:
        files.write(path, key.private_bytes(form.Encoding.PEM, layout, form.NoEncryption()))
    finally:
        os.umask(before)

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
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from pydantic import Field

from fedsift import limits
from fedsift.common import files
from fedsift.common.records import Record
from fedsift.errors import UserError, nearest
from fedsift.privacy import identity
from fedsift.protocol.transport import Roll
from fedsift.values import Credential

_CERTIFICATE_YEARS = 10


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
        """A copy with every site's key signed, if the authority's key is at hand."""
        signatures = {
            name: signature for name, signature in self.endorsements.items() if name in self.sites
        }
        unsigned = self.sites.keys() - signatures.keys()
        if unsigned and os.access(authority_file, os.R_OK):
            authority = _read_authority(authority_file)
            for name in unsigned:
                signatures[name] = identity.endorsement(authority, name, self.sites[name]).hex()
        return self.but(endorsements=signatures)

    def roll(self) -> Roll:
        """Who may take part and who no longer may, as the coordinator's grid holds it."""
        revoked = frozenset(removal.name for removal in self.removed) - set(self.sites)
        erasures = tuple((removal.name, removal.time) for removal in self.removed if removal.erase)
        credentials = {
            name: Credential(key=key, endorsement=bytes.fromhex(self.endorsements.get(name, "")))
            for name, key in self.sites.items()
        }
        return Roll(frozenset(self.sites), revoked, erasures, credentials)

    def remove(self, name: str, time: str, erase: bool) -> None:
        self.endorsements.pop(name, None)
        self.removed.append(
            Removal(name=name, key=self.sites.pop(name, ""), time=time, erase=erase)
        )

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
        """Record an output folder, and forget those that no longer exist."""
        with suppress(OSError, UserError):  # a container may have the credentials read-only
            folders = {folder for folder in cls.of(credentials).folders if Path(folder).exists()}
            folders.add(str(out.resolve()))
            cls(folders=sorted(folders)).write(credentials / "served.json")


def provision(
    folder: Path,
    host: str | None,
    port: int | None,
    add: Sequence[str],
    revoke: Sequence[str],
    erase: Sequence[str] = (),
    keys: Mapping[str, str] | None = None,
) -> Roster:
    """Make or change the credentials in `folder`. The bundles of other sites stay valid.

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
    leaving = list(dict.fromkeys([*revoke, *erase]))
    _check_leaving(folder, roster, leaving, erase)
    _check_names(add)
    _check_keys(roster, leaving, keys)

    if not (path.parent / "server.crt").exists():
        _certify(folder, roster.host)
    for name in leaving:
        removals = [removal for removal in roster.removed if removal.name == name]
        already_erased = name not in roster.sites and bool(removals) and removals[-1].erase
        if not already_erased:
            roster.remove(name, datetime.now(UTC).isoformat(timespec="milliseconds"), name in erase)
    for name in add:
        if name not in roster.sites:
            roster.sites[name] = _make_bundle(folder, name, roster.address, keys.get(name))
    roster.endorsed(folder / "authority.key").but(format=2).write(path)
    return roster


def _check_leaving(folder: Path, roster: Roster, leaving: list[str], erase: Sequence[str]) -> None:
    """Refuse to remove a site that is not on the roster. A former site may still be erased."""
    removed_names = {removal.name for removal in roster.removed}
    for name in leaving:
        if name in roster.sites:
            continue
        if name in erase and (name in removed_names or bundle_folder(folder, name).exists()):
            continue
        hint = f" Did you mean '{nearest(name, roster.sites)}'?" if roster.sites else ""
        raise UserError(f"The roster has no site '{name}'.{hint}")


def _check_names(names: Sequence[str]) -> None:
    for name in names:
        if not name.strip() or name != name.strip() or len(name) > limits.NAME_LENGTH:
            raise UserError(
                f"'{name}' cannot name a site. Use 1 to 200 characters, with no padding."
            )


def _check_keys(roster: Roster, leaving: list[str], new_keys: Mapping[str, str]) -> None:
    """Refuse a second key for one site, and a key that is or was another site's."""
    staying = {name: key for name, key in roster.sites.items() if name not in leaving}
    owners = {removal.key: "a site that was revoked" for removal in roster.removed}
    for name, key in [*staying.items(), *new_keys.items()]:
        if name in staying and staying[name] != key:
            raise UserError(f"Site '{name}' has another key. To replace it, add --revoke for it.")
        owner = owners.setdefault(key, f"'{name}'")
        if owner != f"'{name}'":
            raise UserError(f"The key for '{name}' is that of {owner}. Run `fedsift keygen` anew.")


def bundle_folder(folder: Path, name: str) -> Path:
    return folder / "sites" / files.folder_name(name)


def make_key(bundle: Path) -> str:
    """Make a site's key pair, unless it has one, and return the public key as PEM."""
    path = bundle / "site.key"
    if not path.exists():
        _generate_key(path, PrivateFormat.OpenSSH)
    public = identity.public_text(identity.private_key(bundle).public_key())
    files.write(bundle / "site.pub", public)
    return public


def read_public_key(path: Path) -> str:
    """Read the public key that a site has sent, and return it as PEM."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "PRIVATE KEY" in text:
        raise UserError(f"{path} is a private key, which must stay at its site. Give site.pub.")
    try:
        return identity.public_text(identity.public_key(text))
    except ValueError:
        raise UserError(f"{path} is no site's key. Give the site.pub that `keygen` made.") from None


def _make_bundle(folder: Path, name: str, address: str, public: str | None) -> str:
    """Write a site's bundle and return its public key: `public`, or else a new one."""
    bundle = bundle_folder(folder, name)
    for old in ("site.key", "site.pub"):
        (bundle / old).unlink(missing_ok=True)
    files.write(bundle / "ca.crt", (folder / "coordinator" / "ca.crt").read_bytes())
    Bundle(name=name, coordinator=address).write(bundle / "site.json")
    return public or make_key(bundle)


def _read_authority(path: Path) -> ec.EllipticCurvePrivateKey:
    authority = serialization.load_pem_private_key(path.read_bytes(), None)
    assert isinstance(authority, ec.EllipticCurvePrivateKey)
    return authority


def _certify(folder: Path, host: str) -> None:
    """Make the coordinator's key and certificate, and first the authority's if it has none."""
    hosts = dict.fromkeys([host, "127.0.0.1", "localhost"])  # our own process dials loopback
    try:
        names = [_alternative_name(name) for name in hosts]
    except ValueError:
        raise UserError(f"'{host}' is no host name or address. Give it without a port.") from None
    coordinator = folder / "coordinator"
    if (coordinator / "ca.crt").exists():
        authority = _read_authority(folder / "authority.key")
    else:
        authority = _make_authority(folder)
    key = _generate_key(coordinator / "server.key", PrivateFormat.PKCS8)
    extensions = [
        x509.BasicConstraints(ca=False, path_length=None),
        x509.SubjectAlternativeName(names),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
    ]
    files.write(coordinator / "server.crt", _certificate("coordinator", key, authority, extensions))


def _make_authority(folder: Path) -> ec.EllipticCurvePrivateKey:
    """Write the authority's key and self-signed certificate, and return the key."""
    key = _generate_key(folder / "authority.key", PrivateFormat.PKCS8)
    usage = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    extensions = [x509.BasicConstraints(ca=True, path_length=0), usage]
    files.write(folder / "coordinator" / "ca.crt", _certificate("authority", key, key, extensions))
    return key


def _alternative_name(host: str) -> x509.GeneralName:
    """A host as a certificate names it. Raises ValueError unless it is an address or DNS name."""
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
    """A certificate for `key`, signed by the authority, as PEM."""

    def name(role: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"fedsift {role}")])

    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=name("authority"),
        subject_name=name(role),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=365 * _CERTIFICATE_YEARS),
    )
    identifiers = [
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()),
    ]
    for extension in [*extensions, *identifiers]:
        critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        builder = builder.add_extension(extension, critical)
    return builder.sign(authority, hashes.SHA384()).public_bytes(Encoding.PEM)


def _generate_key(path: Path, key_format: PrivateFormat) -> ec.EllipticCurvePrivateKey:
    """Make a P-384 key, and write it to a file that only its owner can read."""
    key = ec.generate_private_key(ec.SECP384R1())
    path.parent.mkdir(parents=True, exist_ok=True)
    previous_umask = os.umask(0o077)
    try:
        files.write(path, key.private_bytes(Encoding.PEM, key_format, serialization.NoEncryption()))
    finally:
        os.umask(previous_umask)
    return key

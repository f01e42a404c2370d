"""How a site knows that its peers in a sum are not the coordinator's inventions."""

import hashlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as form
from cryptography.hazmat.primitives.asymmetric import ec

from fedsift.errors import UserError
from fedsift.values import Credential

_SCHEME = ec.ECDSA(hashes.SHA384())


def public_text(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(form.Encoding.PEM, form.PublicFormat.SubjectPublicKeyInfo).decode()


def public_key(text: str) -> ec.EllipticCurvePublicKey:
    """Raises ValueError for anything but a P-384 key, as PEM or OpenSSH writes it."""
    load = form.load_pem_public_key if "-----BEGIN" in text else form.load_ssh_public_key
    try:
        key = load(text.strip().encode())
    except UnsupportedAlgorithm:
        raise ValueError("it is no known kind of key") from None
    if not (isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name == "secp384r1"):
        raise ValueError("it is no ECDSA P-384 key")
    return key


def private_key(bundle: Path) -> ec.EllipticCurvePrivateKey:
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key = form.load_ssh_private_key((bundle / "site.key").read_bytes(), None)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return key
    raise UserError(f"{bundle / 'site.key'} is no site's key. Restore it, or make a new one.")


def fingerprint(text: str) -> str:
    return hashlib.sha256(public_text(public_key(text)).encode()).hexdigest()[:32]


def endorsement(authority: ec.EllipticCurvePrivateKey, name: str, key: str) -> bytes:
    return authority.sign(_endorsed(name, key), _SCHEME)


class Identity:
    """A site's key, and whom it trusts: the keys that its owner lists, or else the authority."""

    def __init__(self, bundle: Path, listed: Collection[str]) -> None:
        key = private_key(bundle)
        authority = x509.load_pem_x509_certificate((bundle / "ca.crt").read_bytes()).public_key()
        assert isinstance(authority, ec.EllipticCurvePublicKey)
        self._key, self._authority, self._listed = key, authority, listed
        self.fingerprint = fingerprint(public_text(key.public_key()))

    def sign(self, statement: bytes) -> bytes:
        return self._key.sign(b"fedsift sum " + statement, _SCHEME)

    def vouched_for(self, name: str, credential: Credential | None) -> str:
        """The peer's fingerprint. Raises UserError if it is not to be trusted."""
        if credential is None:
            raise UserError(f"The coordinator gave no key for the peer {name!r}.")
        found = fingerprint(credential.key)
        if self._listed and found not in (*self._listed, self.fingerprint):
            raise UserError(f"The key of the peer {name!r}, {found}, is not among `peers`.")
        signed = credential.endorsement, _endorsed(name, credential.key)
        if not (self._listed or _verifies(self._authority, *signed)):
            raise UserError(f"The federation's authority has not signed the key of {name!r}.")
        return found

    def has_signed(self, credential: Credential | None, signature: bytes, statement: bytes) -> bool:
        return credential is not None and _verifies(
            public_key(credential.key), signature, b"fedsift sum " + statement
        )


def _endorsed(name: str, key: str) -> bytes:
    return f"fedsift site {fingerprint(key)} {name}".encode()


def _verifies(key: ec.EllipticCurvePublicKey, signature: bytes, content: bytes) -> bool:
    try:
        key.verify(signature, content, _SCHEME)
    except InvalidSignature:
        return False
    return True

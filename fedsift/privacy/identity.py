"""Sites' keys and signatures, which keep the coordinator from inventing peers in a secure sum."""

import hashlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedsift.errors import UserError
from fedsift.values import Credential

_SCHEME = ec.ECDSA(hashes.SHA384())
_STATEMENT_PREFIX = b"fedsift sum "


def public_text(key: ec.EllipticCurvePublicKey) -> str:
    """The key as PEM."""
    key_format = serialization.PublicFormat.SubjectPublicKeyInfo
    return key.public_bytes(serialization.Encoding.PEM, key_format).decode()


def public_key(text: str) -> ec.EllipticCurvePublicKey:
    """Parse a public key in PEM or OpenSSH format. Raises ValueError unless it is a P-384 key."""
    data = text.strip().encode()
    try:
        if "-----BEGIN" in text:
            key = serialization.load_pem_public_key(data)
        else:
            key = serialization.load_ssh_public_key(data)
    except UnsupportedAlgorithm:
        raise ValueError("it is no known kind of key") from None
    if not (isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name == "secp384r1"):
        raise ValueError("it is no ECDSA P-384 key")
    return key


def private_key(bundle: Path) -> ec.EllipticCurvePrivateKey:
    """Load the site's private key from its bundle."""
    path = bundle / "site.key"
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key = serialization.load_ssh_private_key(path.read_bytes(), None)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return key
    raise UserError(f"{path} is no site's key. Restore it, or make a new one.")


def fingerprint(text: str) -> str:
    """A short hash of a public key, the same whichever format the key is written in."""
    return hashlib.sha256(public_text(public_key(text)).encode()).hexdigest()[:32]


def endorsement(authority: ec.EllipticCurvePrivateKey, name: str, key: str) -> bytes:
    """The authority's signature on a site's name and public key."""
    return authority.sign(_endorsed_content(name, key), _SCHEME)


class Identity:
    """A site's key, and whom it trusts: the keys that its owner lists, or else the authority."""

    def __init__(self, bundle: Path, listed: Collection[str]) -> None:
        self._key = private_key(bundle)
        authority = x509.load_pem_x509_certificate((bundle / "ca.crt").read_bytes()).public_key()
        assert isinstance(authority, ec.EllipticCurvePublicKey)
        self._authority = authority
        self._trusted_fingerprints = listed
        self.fingerprint = fingerprint(public_text(self._key.public_key()))

    def sign(self, statement: bytes) -> bytes:
        return self._key.sign(_STATEMENT_PREFIX + statement, _SCHEME)

    def vouched_for(self, name: str, credential: Credential | None) -> str:
        """Check that a peer's key is trusted, and return its fingerprint. Else raise UserError."""
        if credential is None:
            raise UserError(f"The coordinator gave no key for the peer {name!r}.")
        peer_fingerprint = fingerprint(credential.key)
        endorsed_content = _endorsed_content(name, credential.key)
        if self._trusted_fingerprints:
            if peer_fingerprint not in (*self._trusted_fingerprints, self.fingerprint):
                raise UserError(
                    f"The key of the peer {name!r}, {peer_fingerprint}, is not among `peers`."
                )
        elif not _verifies(self._authority, credential.endorsement, endorsed_content):
            raise UserError(f"The federation's authority has not signed the key of {name!r}.")
        return peer_fingerprint

    def has_signed(self, credential: Credential | None, signature: bytes, statement: bytes) -> bool:
        """Whether the peer with this credential made `signature` on `statement`."""
        if credential is None:
            return False
        return _verifies(public_key(credential.key), signature, _STATEMENT_PREFIX + statement)


def _endorsed_content(name: str, key: str) -> bytes:
    return f"fedsift site {fingerprint(key)} {name}".encode()


def _verifies(key: ec.EllipticCurvePublicKey, signature: bytes, content: bytes) -> bool:
    try:
        key.verify(signature, content, _SCHEME)
    except InvalidSignature:
        return False
    return True

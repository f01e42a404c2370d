"""A sum that survives dropouts: Bonawitz et al., Practical Secure Aggregation (CCS 2017).

Site u sends  x[u] + stream(b[u]) + sum over v of ±stream(agree(s[u], s[v])),  with the sign by the
order of u and v, so the pairs cancel. Beforehand it has given each peer a share of both seeds. For
a site whose vector came, the peers then reveal their shares of b; for one that dropped out, of s;
and never both. Every sum has seeds of its own.

X25519, HKDF, ChaCha20 and Poly1305 are `cryptography`'s, and Shamir's scheme is PyCryptodome's.
Sites are known by their position among the peers. `context` names the run and the sum.
"""

import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Self, TypeVar

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedsift.common.records import Array, Record
from fedsift.protocol import Advert

K = TypeVar("K")
SEED = 16
ENVELOPE = 2 * SEED + 16
_NONCE = bytes(12)
"""Each envelope has a key of its own."""


def threshold_of(peers: int, fewest: int) -> int:
    """The sites that must stay to the end. Two such sets always overlap by a third of all."""
    return max(peers - peers // 3, fewest)


def willing(fewest: Mapping[K, int]) -> list[K]:
    """The largest set of sites in which each has as many peers as its owner asks for."""
    sites = [*fewest]
    while (kept := [site for site in sites if fewest[site] <= len(sites)]) != sites:
        sites = kept
    return sites


def contributors(adverts: Mapping[int, Advert]) -> dict[str, list[int]]:
    """Who adds each modality. To count a site that holds it back would leave the rest exposed."""
    names = {name for advert in adverts.values() for name in advert.modalities}
    return {
        name: willing({at: each.fewest for at, each in adverts.items() if name in each.modalities})
        for name in names
    }


def exposed(adverts: Mapping[int, Advert], survivors: Collection[int]) -> dict[int, str]:
    """The survivors that have too few peers left in some modality, and that modality."""
    left = {name: {*sites} & {*survivors} for name, sites in contributors(adverts).items()}
    return {at: m for m, sites in left.items() for at in sites if len(sites) < adverts[at].fewest}


class Seeds(Record):
    """A site's half of one sum."""

    context: bytes
    cipher: bytes
    pairs: bytes
    own: bytes

    @classmethod
    def fresh(cls, context: bytes) -> Self:
        cipher, pairs, own = (secrets.token_bytes(SEED) for _ in range(3))
        return cls(context=context, cipher=cipher, pairs=pairs, own=own)

    def advert(self, modalities: list[str], fewest: int) -> Advert:
        cipher, pairs = (_public(seed) for seed in (self.cipher, self.pairs))
        return Advert(cipher_key=cipher, mask_key=pairs, modalities=modalities, fewest=fewest)

    def envelopes(self, me: int, peers: Sequence[Advert], threshold: int) -> list[bytes]:
        """One for each peer, and one for this site itself."""
        pairs, own = (
            Shamir.split(threshold, len(peers), seed, False) for seed in (self.pairs, self.own)
        )
        return [
            self._seal(peer, me, to).encrypt(_NONCE, pairs[to][1] + own[to][1], None)
            for to, peer in enumerate(peers)
        ]

    def opened(self, me: int, peers: Sequence[Advert], inbox: Sequence[bytes]) -> dict[int, bytes]:
        """Both shares from each peer that sent any. Raises ValueError for a forged envelope."""
        try:
            return {
                sender: self._seal(peer, sender, me).decrypt(_NONCE, envelope, None)
                for sender, (peer, envelope) in enumerate(zip(peers, inbox, strict=True))
                if envelope
            }
        except InvalidTag:
            raise ValueError("an envelope is not from the peer that it names") from None

    def masked(self, vector: Array, me: int, sharers: Mapping[int, Advert]) -> Array:
        own = _stream(self.own, self.context, len(vector))
        return vector + own + _pair_masks(self.pairs, me, sharers, self.context, len(vector))

    def _seal(self, peer: Advert, sender: int, receiver: int) -> ChaCha20Poly1305:
        purpose = b"envelope %d %d %s" % (sender, receiver, self.context)
        return ChaCha20Poly1305(_key(_agreed(self.cipher, peer.cipher_key), purpose))


def revealed(shares: Mapping[int, bytes], survivors: Collection[int]) -> list[bytes]:
    """Of what `opened` gave: one of the two shares for each peer, in order."""
    return [both[SEED:] if at in survivors else both[:SEED] for at, both in sorted(shares.items())]


def unmasked(
    total: Array,
    sharers: Mapping[int, Advert],
    survivors: Collection[int],
    reveals: Mapping[int, Sequence[bytes]],
    context: bytes,
) -> Array:
    """The coordinator's half. `total` adds the survivors' vectors; `reveals` are a threshold's."""
    stayed = {at: sharers[at] for at in survivors}
    for index, (at, peer) in enumerate(sorted(sharers.items())):
        seed = Shamir.combine(
            [(sender + 1, each[index]) for sender, each in reveals.items()], False
        )
        if at in survivors:
            total = total - _stream(seed, context, len(total))
        elif _public(seed) == peer.mask_key:
            total = total + _pair_masks(seed, at, stayed, context, len(total))
        else:
            raise ValueError("the shares of a site that dropped out do not give its key")
    return total


def _pair_masks(
    seed: bytes, me: int, peers: Mapping[int, Advert], context: bytes, length: int
) -> Array:
    found = np.zeros(length, "u8")
    for at, peer in peers.items():
        if at != me:
            stream = _stream(_agreed(seed, peer.mask_key), context, length)
            found = found + stream if me < at else found - stream
    return found


def _key(material: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), 32, None, b"fedsift " + purpose).derive(material)


def _private(seed: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_key(seed, b"key"))


def _public(seed: bytes) -> bytes:
    return _private(seed).public_key().public_bytes_raw()


def _agreed(seed: bytes, public: bytes) -> bytes:
    return _private(seed).exchange(X25519PublicKey.from_public_bytes(public))


def _stream(material: bytes, context: bytes, length: int) -> Array:
    cipher = Cipher(algorithms.ChaCha20(_key(material, b"mask " + context), bytes(16)), None)
    return np.frombuffer(cipher.encryptor().update(bytes(8 * length)), "<u8")

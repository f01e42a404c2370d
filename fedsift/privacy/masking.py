"""A sum that survives dropouts: Bonawitz et al., Practical Secure Aggregation (CCS 2017).

Site u sends  x[u] + stream(b[u]) + sum over v of ±stream(agree(s[u], s[v])),  with the sign by the
order of u and v, so the pairs cancel. Beforehand it has given each peer a share of both seeds. For
a site whose vector came, the peers then reveal their shares of b; for one that dropped out, of s;
and never both. A site that is still there reveals its own b, so that the shares are needed only for
those that have left. Every sum has seeds of its own.

X25519, HKDF, ChaCha20 and Poly1305 are `cryptography`'s, and Shamir's scheme is `shamirs`'.
Sites are known by their position among the peers. `context` names the run and the sum.
"""

import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Self, TypeVar

import numpy as np
import shamirs
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedsift.common.records import Array, Record
from fedsift.values import Advert

K = TypeVar("K")
SEED = 16
ENVELOPE = 2 * SEED + 16
_PRIME = 2**128 - 159
"""The largest below 2^128. A seed is larger once in 2^120."""
_NONCE = bytes(12)
"""A fixed nonce is safe, because each envelope has a key of its own."""


def threshold_of(peers: int, fewest: int) -> int:
    """How many sites must stay to the end. Two such sets always overlap by a third of all."""
    return max(peers - peers // 3, fewest)


def willing(fewest: Mapping[K, int]) -> list[K]:
    """The largest set of sites in which each has as many peers as its owner asks for."""
    sites = list(fewest)
    while True:
        satisfied = [site for site in sites if fewest[site] <= len(sites)]
        if satisfied == sites:
            return sites
        sites = satisfied


def contributors(adverts: Mapping[int, Advert]) -> dict[str, list[int]]:
    """For each modality, the sites that add it: those that have it and have enough peers in it.

    To count a site that holds the modality back would leave the rest exposed.
    """
    modalities = {modality for advert in adverts.values() for modality in advert.modalities}
    sites_by_modality = {}
    for modality in modalities:
        fewest = {
            site: advert.fewest for site, advert in adverts.items() if modality in advert.modalities
        }
        sites_by_modality[modality] = willing(fewest)
    return sites_by_modality


def exposed(adverts: Mapping[int, Advert], survivors: Collection[int]) -> dict[int, str]:
    """The survivors that have too few peers left in some modality, and that modality."""
    modality_by_site = {}
    for modality, sites in contributors(adverts).items():
        remaining = set(sites) & set(survivors)
        for site in remaining:
            if len(remaining) < adverts[site].fewest:
                modality_by_site[site] = modality
    return modality_by_site


class Seeds(Record):
    """A site's secrets for one sum, and its steps of the protocol."""

    context: bytes
    cipher: bytes
    """Seeds the key pair that encrypts envelopes."""
    pairs: bytes
    """s[u], which seeds the key pair behind the pairwise masks."""
    own: bytes
    """b[u], which seeds the self-mask."""

    @classmethod
    def fresh(cls, context: bytes) -> Self:
        return cls(
            context=context,
            cipher=secrets.token_bytes(SEED),
            pairs=secrets.token_bytes(SEED),
            own=secrets.token_bytes(SEED),
        )

    def advert(self, modalities: list[str], fewest: int) -> Advert:
        """The site's two public keys, with what it can add and how many peers it asks for."""
        return Advert(
            cipher_key=_public_key(self.cipher),
            mask_key=_public_key(self.pairs),
            modalities=modalities,
            fewest=fewest,
        )

    def envelopes(self, me: int, peers: Sequence[Advert], threshold: int) -> list[bytes]:
        """Encrypt a Shamir share of both mask seeds for each peer, this site included."""
        pair_shares = _split(self.pairs, len(peers), threshold)
        self_shares = _split(self.own, len(peers), threshold)
        envelopes = []
        for receiver, peer in enumerate(peers):
            shares = pair_shares[receiver] + self_shares[receiver]
            envelopes.append(self._cipher_for(peer, me, receiver).encrypt(_NONCE, shares, None))
        return envelopes

    def opened(self, me: int, peers: Sequence[Advert], inbox: Sequence[bytes]) -> dict[int, bytes]:
        """Decrypt both shares from each peer that sent any. Raises ValueError for a forgery."""
        try:
            return {
                sender: self._cipher_for(peer, sender, me).decrypt(_NONCE, envelope, None)
                for sender, (peer, envelope) in enumerate(zip(peers, inbox, strict=True))
                if envelope
            }
        except InvalidTag:
            raise ValueError("an envelope is not from the peer that it names") from None

    def masked(self, vector: Array, me: int, sharers: Mapping[int, Advert]) -> Array:
        """Add the self-mask and the pairwise masks to `vector`, modulo 2^64."""
        self_mask = _stream(self.own, self.context, len(vector))
        return vector + self_mask + _pair_masks(self.pairs, me, sharers, self.context, len(vector))

    def revealed(
        self, me: int, shares: Mapping[int, bytes], survivors: Collection[int]
    ) -> list[bytes]:
        """For each peer in `opened`, a share of b if it survived, else of s. For this site, b."""
        picked = {
            site: both[SEED:] if site in survivors else both[:SEED] for site, both in shares.items()
        }
        return [share for _, share in sorted((picked | {me: self.own}).items())]

    def _cipher_for(self, peer: Advert, sender: int, receiver: int) -> ChaCha20Poly1305:
        """The cipher for one envelope between this site and `peer`."""
        purpose = b"envelope %d %d %s" % (sender, receiver, self.context)
        return ChaCha20Poly1305(_derive_key(_shared_secret(self.cipher, peer.cipher_key), purpose))


def unmasked(
    total: Array,
    sharers: Mapping[int, Advert],
    survivors: Collection[int],
    reveals: Mapping[int, Sequence[bytes]],
    threshold: int,
    context: bytes,
) -> Array:
    """Remove the masks from `total`, the sum of the survivors' vectors, at the coordinator.

    `reveals` holds what a threshold of sites, or more, have `revealed`.
    """
    surviving_adverts = {site: sharers[site] for site in survivors}
    for index, (site, advert) in enumerate(sorted(sharers.items())):
        if site in reveals:
            seed = reveals[site][index]
        else:
            seed = _combine(
                {sender: reveal[index] for sender, reveal in reveals.items()}, threshold
            )
        if site in survivors:
            total = total - _stream(seed, context, len(total))
        elif _public_key(seed) == advert.mask_key:
            total = total + _pair_masks(seed, site, surviving_adverts, context, len(total))
        else:
            raise ValueError("the shares of a site that dropped out do not give its key")
    return total


def _split(seed: bytes, peers: int, threshold: int) -> list[bytes]:
    shares = shamirs.shares(int.from_bytes(seed), peers, _PRIME, threshold, compact=True)
    return [share.value.to_bytes(SEED) for share in shares]


def _combine(shares: Mapping[int, bytes], threshold: int) -> bytes:
    points = [shamirs.share(site + 1, int.from_bytes(share)) for site, share in shares.items()]
    return int(shamirs.interpolate(points, _PRIME, threshold)).to_bytes(SEED)


def _pair_masks(
    seed: bytes, me: int, peers: Mapping[int, Advert], context: bytes, length: int
) -> Array:
    """The sum of one site's pairwise masks: plus for each later peer, minus for each earlier."""
    total = np.zeros(length, "u8")
    for site, advert in peers.items():
        if site != me:
            mask = _stream(_shared_secret(seed, advert.mask_key), context, length)
            total = total + mask if me < site else total - mask
    return total


def _derive_key(material: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), length=32, salt=None, info=b"fedsift " + purpose).derive(material)


@lru_cache(maxsize=2)
def _private_key(seed: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_derive_key(seed, b"key"))


def _public_key(seed: bytes) -> bytes:
    return _private_key(seed).public_key().public_bytes_raw()


def _shared_secret(seed: bytes, peer_key: bytes) -> bytes:
    return _private_key(seed).exchange(X25519PublicKey.from_public_bytes(peer_key))


def _stream(material: bytes, context: bytes, length: int) -> Array:
    """Expand a secret into `length` pseudorandom 64-bit words."""
    key = _derive_key(material, b"mask " + context)
    cipher = Cipher(algorithms.ChaCha20(key, nonce=bytes(16)), mode=None)
    return np.frombuffer(cipher.encryptor().update(bytes(8 * length)), "<u8")

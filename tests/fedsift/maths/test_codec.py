from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from fedsift import protocol
from fedsift.maths import codec
from fedsift.storage.checkpoint import GroupWeights, PartState
from fedsift.values import Contribution, Signature
from strategies.parts import Part
from strategies.rounds.deliveries import _delivery

bits = st.sampled_from([4, 8, 32])
weights = st.dictionaries(
    st.sampled_from("abc"),
    arrays(
        "f4",
        array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=9),
        elements=st.floats(-1024, 1024, width=32),
    ),
    min_size=1,
)


@given(weights, bits)
def test_the_error_is_bounded_and_the_size_known(difference, bits):
    blob = codec.encode(difference, bits)
    assert len(blob) == codec.size(difference, bits)
    for name, found in codec.decode(blob, difference, bits).items():
        sent = difference[name]
        bound = np.abs(sent).max(initial=0) / (2**bits - 2) if sent.ndim > 1 and bits < 32 else 0
        assert found.shape == sent.shape
        assert np.abs(found - sent).max(initial=0) <= bound * 1.001 + 1e-37


@given(weights, st.sampled_from([4, 8]))
def test_error_feedback_delivers_everything_in_the_end(difference, bits):
    blob, owed = codec.compress(difference, None, bits)
    received = codec.decode(blob, difference, bits)
    for _ in range(6):
        blob, owed = codec.compress(codec.subtract(difference, difference), owed, bits)
        received = codec.add(received, codec.decode(blob, difference, bits))
    for name, sent in difference.items():
        assert received[name] == pytest.approx(sent, abs=1e-3)


@given(bits, st.lists(st.sampled_from(["missed", "heard", "heard twice"]), max_size=25))
def test_both_ends_stay_in_step(bits, rounds):
    rng = np.random.default_rng(len(rounds))
    start = {"w": rng.normal(size=(20, 30)).astype("f4"), "count": np.array(0)}
    encoder, held, version = GroupWeights(weights=start), start, 0
    part = Part("m", PartState(members={}, encoders=[encoder]), bits)
    for fate in [*rounds, "heard"]:
        part.move(0, {"w": rng.normal(size=(20, 30)), "count": np.array(2.0)})
        if fate == "missed":
            continue
        delivery = protocol.Delivery.unpack(_delivery(encoder, "m", 0, version).pack())
        ((_, _, size),) = protocol.Step(run="0" * 16, deliveries=[delivery]).payloads()
        assert size <= sum(array.nbytes for array in start.values())
        before = held
        for _ in range(1 + (fate == "heard twice")):  # a repeat starts from the same generation
            held = delivery.snapshot or before
            for step in delivery.steps:
                held = codec.add(held, codec.decode(step, held, bits))
        version = encoder.version
        assert np.array_equal(held["w"], (encoder.published or encoder.weights)["w"])
        assert np.abs(held["w"] - encoder.weights["w"]).max() < 0.5
    assert held["count"] == 2 * (len(rounds) + 1)
    assert _delivery(encoder, "m", 0, version) is None


@given(weights, bits, st.integers(-50, 10**6).filter(bool))
def test_a_blob_of_the_wrong_length_is_refused_unread(like, bits, extra):
    length = abs(codec.size(like, bits) + extra)
    with pytest.raises(ValueError, match="bytes where"):
        codec.decode(bytes(length + (length == codec.size(like, bits))), like, bits)


@pytest.mark.parametrize("bits", [4, 8, 32])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_divergence_is_not_hidden_by_rounding(bits, bad):
    difference = {"w": np.array([[1, bad]], "f4")}
    blob, owed = codec.compress(difference, None, bits)
    assert not owed
    with pytest.raises(ValueError, match="NaN or infinity"):
        codec.decode(blob, difference, bits)


@given(st.data(), st.sampled_from([protocol.Signatures, protocol.Bids]))
def test_a_damaged_record_raises_only_value_error(data, kind):
    signature = Signature(vectors=np.ones((1, 2), "f4"), classes=[0], counts=[3])
    blob = bytearray(
        protocol.Signatures(contributions={"m": Contribution(signature=signature)}).pack()
    )
    blob[data.draw(st.integers(0, len(blob) - 1))] = data.draw(st.integers(0, 255))
    with suppress(ValueError):
        assert isinstance(kind.unpack(bytes(blob[: data.draw(st.integers(40, 200))])), kind)

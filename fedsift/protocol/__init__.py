"""Everything that crosses the network.

The coordinator sends a `Request`, and the site answers with one `Reply`:

    Describe -> Description    once per connection
    Draft    -> Initial        once, from one site, for encoders that are networks
    Sign     -> Signatures     once
    Enrol    -> Scores         once
    Offer    -> Bids           each round
    Collect  -> Uploads        each round, from chosen sites only
    Close    -> FinalScores    once

`replies.py` is all that a site ever sends.
"""

from fedsift.protocol.replies import (
    Bids,
    Description,
    FinalScores,
    Initial,
    RawBid,
    Refusal,
    Reply,
    Scores,
    Signature,
    Signatures,
    Uploads,
)
from fedsift.protocol.requests import (
    REQUESTS,
    Close,
    Collect,
    Describe,
    Draft,
    Enrol,
    Offer,
    Request,
    Setup,
    Sign,
    Step,
)
from fedsift.protocol.terms import (
    JOINT,
    RULES,
    VERSION,
    Budget,
    Content,
    Delivery,
    Factor,
    HeadStart,
    Kind,
    Moments,
    Parcel,
    Plan,
    Pooled,
    Reading,
    Schema,
    Shape,
)

__all__ = [
    "JOINT", "REQUESTS", "RULES", "VERSION", "Bids", "Budget", "Close", "Collect", "Content",
    "Delivery", "Describe", "Description", "Draft", "Enrol", "Factor", "FinalScores", "HeadStart",
    "Initial", "Kind", "Moments", "Offer", "Parcel", "Plan", "Pooled", "RawBid", "Reading",
    "Refusal", "Reply", "Request", "Schema", "Scores", "Setup", "Shape", "Sign", "Signature",
    "Signatures", "Step", "Uploads",
]  # fmt: skip

"""Everything that crosses the network.

The coordinator sends a `Request`, and the site answers with one `Reply`:

    Describe -> Description    once per connection
    Draft    -> Initial        once, from one site, for encoders that are networks
    Sign     -> Signatures     once
    Enrol    -> Scores         once
    Offer    -> Bids           each round
    Collect  -> Uploads        each round, from chosen sites only
    Close    -> FinalScores    once
    Notice   -> nothing        to a site that is turned away

A visit to a standing federation has each of these only if it brings something new, and a Notice:

    Greet      -> Greeting
    Contribute -> Signatures   in the frame, and in the next one while that is being revised
    Refit      -> Scores
    Finish     -> FinalScores

`replies.py` is all that a site ever sends.
"""

from fedsift.protocol.replies import (
    Bids,
    Description,
    FinalScores,
    Greeting,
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
    VISITING,
    Close,
    Collect,
    Contribute,
    Describe,
    Draft,
    Enrol,
    Finish,
    Greet,
    Notice,
    Offer,
    Refit,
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
    "JOINT", "REQUESTS", "RULES", "VERSION", "VISITING", "Bids", "Budget", "Close", "Collect",
    "Content", "Contribute", "Delivery", "Describe", "Description", "Draft", "Enrol", "Factor",
    "FinalScores", "Finish", "Greet", "Greeting", "HeadStart", "Initial", "Kind", "Moments",
    "Notice", "Offer", "Parcel", "Plan", "Pooled", "RawBid", "Reading", "Refit", "Refusal", "Reply",
    "Request", "Schema", "Scores", "Setup", "Shape", "Sign", "Signature", "Signatures", "Step",
    "Uploads",
]  # fmt: skip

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

With a secure sum or noise, a run is a few sums after the description, and then Conclude -> Ready:

    Advertise -> Advert        keys for this sum
    Share     -> Shares        of the site's seeds, sealed for its peers
    Add       -> Summand       the only step of a sum without masks
    Confirm   -> Confirmation  of whose vectors came
    Unmask    -> Reveal        the shares that take the masks off the total

`replies.py` is all that a site ever sends.
"""

from fedsift.protocol.replies import (
    Advert,
    Bids,
    Confirmation,
    Description,
    FinalScores,
    Greeting,
    Initial,
    RawBid,
    Ready,
    Refusal,
    Reply,
    Reveal,
    Scores,
    Shares,
    Signature,
    Signatures,
    Summand,
    Uploads,
)
from fedsift.protocol.requests import (
    REQUESTS,
    ROUNDS,
    SUMMING,
    VISITING,
    Add,
    Advertise,
    Briefing,
    Close,
    Collect,
    Conclude,
    Confirm,
    Contribute,
    Describe,
    Draft,
    Enrol,
    Finish,
    Greet,
    Notice,
    Offer,
    Peer,
    Refit,
    Request,
    Setup,
    Share,
    Sign,
    Stage,
    Step,
    Unmask,
    context_of,
)
from fedsift.values import (
    JOINT,
    RULES,
    VERSION,
    Budget,
    Content,
    Credential,
    Delivery,
    Factor,
    HeadStart,
    Kind,
    Moments,
    Parcel,
    Plan,
    Pooled,
    Privacy,
    Reading,
    Schema,
    Shape,
    Total,
)

__all__ = [
    "JOINT", "REQUESTS", "ROUNDS",
    "RULES", "SUMMING", "VERSION", "VISITING", "Add", "Advert", "Advertise",
    "Bids", "Briefing", "Budget", "Close", "Collect", "Conclude", "Confirm", "Confirmation",
    "Content", "Contribute", "Credential", "Delivery", "Describe", "Description", "Draft", "Enrol",
    "Factor", "FinalScores", "Finish", "Greet", "Greeting", "HeadStart", "Initial", "Kind",
    "Moments", "Notice", "Offer", "Parcel", "Peer", "Plan", "Pooled", "Privacy", "RawBid",
    "Reading", "Ready", "Refit", "Refusal", "Reply", "Request", "Reveal", "Schema", "Scores",
    "Setup", "Shape", "Share", "Shares", "Sign", "Signature", "Signatures", "Stage", "Step",
    "Summand", "Total", "Unmask", "Uploads", "context_of",
]  # fmt: skip

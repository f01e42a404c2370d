"""Everything that crosses the network. Nothing here is stored.

The coordinator sends a `Request`, and the site answers with one `Reply`:

    Describe -> Description    once per connection or visit. It states the run's terms
    Compute  -> Summand        the site's part of one statistic
    Draft    -> Initial        once, from one site, for encoders that are networks
    Sign     -> Signatures     the site's own contributions
    Enrol    -> Scores         the site fits its first model
    Offer    -> Bids           each round
    Collect  -> Uploads        each round, from chosen sites only
    Close    -> Closed         the site saves its final model
    Notice   -> nothing        at the end of a visit, or to a site that is turned away

A secure sum puts four more steps around each Compute:

    Advertise -> Keys          for this sum
    Share     -> Shares        of the site's seeds, sealed for its peers
    Confirm   -> Confirmation  of whose vectors came
    Unmask    -> Reveal        the shares that take the masks off the total

`replies.py` is all that a site ever sends.
"""

from fedsift.protocol.content import VERSION, Content
from fedsift.protocol.replies import (
    Bids,
    Closed,
    Confirmation,
    Description,
    Initial,
    Keys,
    RawBid,
    Refusal,
    Reply,
    Reveal,
    Scores,
    Shares,
    Signatures,
    Summand,
    Uploads,
)
from fedsift.protocol.requests import (
    REQUESTS,
    Advertise,
    Briefing,
    Close,
    Collect,
    Compute,
    Confirm,
    Delivery,
    Describe,
    Draft,
    Enrol,
    Notice,
    Offer,
    Parcel,
    Request,
    SecureStep,
    Setup,
    Share,
    Sign,
    Step,
    Unmask,
)

__all__ = [
    "REQUESTS", "VERSION", "Advertise", "Bids", "Briefing", "Close", "Closed", "Collect", "Compute",
    "Confirm", "Confirmation", "Content", "Delivery", "Describe", "Description", "Draft", "Enrol",
    "Initial", "Keys", "Notice", "Offer", "Parcel", "RawBid", "Refusal", "Reply", "Request",
    "Reveal", "Scores", "SecureStep", "Setup", "Share", "Shares", "Sign", "Signatures", "Step",
    "Summand", "Unmask", "Uploads",
]  # fmt: skip

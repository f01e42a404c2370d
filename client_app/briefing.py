"""The schema and the totals that a request brings.

In a cohort's run, the first request that names one fixes it: two answers under two schemas could
be set against each other. Between visits both change, as other sites come.
"""

from client_app.home import Home
from client_app.local_data import LocalData
from client_app.terms import require_same
from fedsift import protocol
from fedsift.errors import UserError
from fedsift.storage.site import Received
from fedsift.storage.store import NoStoreError, Store
from fedsift.values import Schema, Terms


def agreed_schema(
    request: protocol.Setup, store: Store, terms: Terms, home: Home, data: LocalData
) -> Schema:
    schema = request.schema_
    if terms.noised and not _bounds_hold(schema, terms, home, data):
        raise UserError("The coordinator's classes or columns are not those of the study.")
    if terms.standing:
        return schema
    if agreed := store.find(Schema):
        require_same(agreed, schema, "schema")
    else:
        store.save(schema)
    return schema


def received_totals(request: protocol.Briefing, store: Store, terms: Terms) -> Received:
    """The totals up to the request's last. Those that the site has are never replaced."""
    if terms.standing:
        return Received(sites=request.sites, totals=request.totals)
    stored = store.find(Received)
    held = stored.totals if stored else []
    if request.first > len(held):
        raise NoStoreError
    received = Received(sites=request.sites, totals=held[: request.first] + request.totals)
    if stored:
        shared = min(len(held), len(received.totals))
        require_same(
            stored.but(totals=held[:shared]),
            received.but(totals=received.totals[:shared]),
            "totals",
        )
    if not stored or len(received.totals) > len(held):
        store.save(received)
    return received


def _bounds_hold(schema: Schema, terms: Terms, home: Home, data: LocalData) -> bool:
    """Whether the schema is one for which the noise was sized. No one sample decides this."""
    listed = terms.privacy.classes if terms.privacy else []
    has_listed_classes = schema.classes == listed or (not listed and home.simulated_sites > 0)
    shapes = schema.modalities.values()
    has_distinct_channels = all(len(set(shape.channels)) == len(shape.channels) for shape in shapes)
    allows_the_labels = schema.multi_label or not data.samples.multi_label
    return has_listed_classes and has_distinct_channels and allows_the_labels

"""Which terms a site's owner accepts, and which requests those terms allow."""

from client_app import consent
from client_app.home import Home
from fedsift import protocol
from fedsift.common.records import Record
from fedsift.common.references import is_reference
from fedsift.errors import UserError
from fedsift.inference import validation
from fedsift.protocol import Request
from fedsift.values import Reading, Terms
from strategies.recipe import own_code


def check_terms(terms: Terms, home: Home) -> None:
    """Refuse terms that the owner's policy rules out. Raises HeldError if they await approval."""
    policy = home.policy
    policy.check_privacy(terms)
    if terms.standing and terms.masked:
        raise UserError("The coordinator offers a secure sum, which no visit can have.")
    if terms.noised and not _is_stable(terms.reading):
        raise UserError("The coordinator asks to read the data in a way that noise cannot cover.")
    if policy.hold:
        consent.check(home.store, terms, consent.federation_of(home.keys))
    if (terms.standing or terms.noised) and terms.exact_settings:
        raise UserError("The coordinator asks for figures that visits and noise cannot cover.")
    builders = [terms.training.encoder, *terms.reading.embedders.values()]
    if terms.validated:
        builders += validation.builders_in(validation.model_in(terms))
    for reference in [*filter(is_reference, builders), *own_code(terms)]:
        policy.check_code(reference)


def check_renewal(agreed: Terms, terms: Terms) -> None:
    """Refuse new terms for a run, unless they differ only in what may change.

    A resumed run may get more rounds. A standing federation may move to another method.
    """
    require_same(agreed.reading, terms.reading, "way of reading the data")
    hiding = agreed.but(privacy=terms.privacy, standing=terms.standing)
    require_same(agreed, hiding, "privacy or scheduler")
    if not terms.standing:
        require_same(agreed, terms.but(rounds=agreed.rounds, strategy=agreed.strategy), "plan")


def answerable(terms: Terms) -> set[type[Request]]:
    """The kinds of request that a site answers under these terms."""
    kinds: set[type[Request]] = {
        protocol.Describe,
        protocol.Compute,
        protocol.Enrol,
        protocol.Close,
    }
    if terms.masked:
        return kinds | {protocol.Advertise, protocol.Share, protocol.Confirm, protocol.Unmask}
    if terms.standing:
        return kinds | {protocol.Sign}
    if terms.is_summed:
        return kinds
    return kinds | {protocol.Sign, protocol.Draft, protocol.Offer, protocol.Collect}


def check_request(request: Request, terms: Terms) -> None:
    if type(request) not in answerable(terms):
        raise UserError("The coordinator asks for something that this run's terms rule out.")
    is_round = isinstance(request, protocol.Offer | protocol.Collect)
    if isinstance(request, protocol.Step) and is_round and not 0 < request.round <= terms.rounds:
        raise UserError("The coordinator asks for more rounds than the run's terms have.")
    if terms.masked and _is_tailored(request):
        raise UserError("Under a secure sum, a site's model takes nothing but the totals.")


def require_same(agreed: Record, asked: Record, what: str) -> None:
    if agreed.pack() != asked.pack():
        raise UserError(f"The coordinator has changed the run's {what}. Start a new run.")


def _is_stable(reading: Reading) -> bool:
    return reading.stable and reading.precision == "float32" and reading.rules > 0


def _is_tailored(request: Request) -> bool:
    """Whether it would shape one site's model, whose scores could then stand out of a sum."""
    if isinstance(request, protocol.Enrol) and (request.priors or request.scales):
        return True
    return isinstance(request, protocol.Step) and bool(request.deliveries or request.parcels)

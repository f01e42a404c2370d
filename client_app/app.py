"""Flower messages in, replies out. No exception's text leaves a deployed site."""

import logging
from functools import partial

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from client_app.consent import HeldError
from client_app.guarded import Guarded
from client_app.home import home_of
from client_app.noisy_visitor import NoisyVisitor
from client_app.site import Site
from client_app.store import NoStoreError, Store, Terms
from client_app.visitor import Visitor
from fedsift import protocol
from fedsift.config.policy import OwnerRefusesError
from fedsift.errors import UserError
from fedsift.protocol import Refusal
from fedsift.protocol.transport import unwrap, wrap

log = logging.getLogger("fedsift")
app = ClientApp()
_sites: dict[str, dict[str, Site]] = {}
"""The latest run's sites, with their data, for processes that outlive a message."""
_ROLES = {(0, 0): Site, (0, 1): Guarded, (1, 0): Visitor, (1, 1): NoisyVisitor}
"""By whether it is a visit, and whether its sums are hidden."""


def answer(kind: type[protocol.Request], message: Message, context: Context) -> Message:
    simulated = "partition-id" in context.node_config and "data" not in context.node_config
    try:
        reply = _answer(kind, unwrap(message.content), context)
        return Message(wrap(reply), reply_to=message)
    except NoStoreError:
        code, reason = Refusal.NO_STORE, "its store no longer has this run"
    except HeldError:
        code, reason = Refusal.HELD, "its owner has not approved the study yet"
    except OwnerRefusesError as error:
        log.error("%s", error)
        code, reason = Refusal.UNABLE, error.reason
    except (UserError, OSError) as error:
        if simulated:
            code, reason = Refusal.MISTAKE, str(error)
        else:
            log.error("%s", error)
            code, reason = Refusal.UNABLE, "its data, disk or owner's settings do not allow this"
    except Exception as error:
        log.exception("The site could not answer a %s request.", kind.__name__)
        code, reason = Refusal.UNABLE, f"it failed with {type(error).__name__}"
        starting = kind is protocol.Enrol or not issubclass(kind, protocol.Step)
        if simulated and starting:  # asking again would not help
            code, reason = Refusal.MISTAKE, f"A site could not start: {error!r}. See above."
    return Message(Error(int(code), reason), reply_to=message)


def _answer(kind: type[protocol.Request], blob: bytes, context: Context) -> bytes:
    request = kind.unpack(blob)
    if isinstance(request, protocol.Notice):  # it is for `fedsift join`, and has no answer
        return b""
    home = home_of(context)
    if request.run not in _sites:
        _sites.clear()
    sites = _sites.setdefault(request.run, {})
    key = str(home.store)
    store = Store(home.store, request.run)
    terms = request if isinstance(request, protocol.Describe) else store.load(Terms)
    role = _ROLES[isinstance(request, protocol.VISITING), bool(terms.privacy)]
    if isinstance(request, protocol.Describe) or type(sites.get(key)) is not role:
        sites[key] = role(home, store)
    return sites[key].answer(request, len(blob))


for _kind in protocol.REQUESTS:
    _category, _action = _kind.message_type.split(".")
    getattr(app, _category)(_action)(partial(answer, _kind))

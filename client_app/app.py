"""Flower messages in, replies out. No exception's text leaves a deployed site."""

import logging
from functools import partial
from pathlib import Path

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from client_app.consent import HeldError
from client_app.home import home_of
from client_app.site import Site
from fedsift import protocol
from fedsift.common import files
from fedsift.config.policy import RefusalError
from fedsift.errors import UserError
from fedsift.protocol import Refusal, Request
from fedsift.protocol.transport import unwrap, wrap
from fedsift.storage.store import NoStoreError

log = logging.getLogger("fedsift")
app = ClientApp()
_sites: dict[str, dict[Path, Site]] = {}
"""The latest run's sites by their stores, so that a process that lives on reads their data once."""


def answer(kind: type[Request], message: Message, context: Context) -> Message:
    simulated = "partition-id" in context.node_config and "data" not in context.node_config
    try:
        reply = _answer(kind, unwrap(message.content), context)
        return Message(wrap(reply), reply_to=message)
    except NoStoreError:
        code, reason = Refusal.NO_STORE, "its store no longer has this run"
    except HeldError:
        code, reason = Refusal.HELD, "its owner has not approved the study yet"
    except RefusalError as error:
        log.error("%s", error)
        code, reason = Refusal.UNABLE, error.reason
    except (UserError, OSError) as error:
        if simulated:
            code, reason = Refusal.MISTAKE, str(error)
        elif files.is_disk_fault(error):
            log.error("%s", error)
            code, reason = Refusal.DISK, "its disk is full or failing"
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


def _answer(kind: type[Request], blob: bytes, context: Context) -> bytes:
    request = _unpack(kind, blob)
    if isinstance(request, protocol.Notice):  # it is for `fedsift join`, and has no answer
        return b""
    home = home_of(context)
    if request.run not in _sites:
        _sites.clear()
    sites = _sites.setdefault(request.run, {})

    site = sites.pop(home.store, None)
    if isinstance(request, protocol.Describe):
        site = Site.agreeing_to(request.terms, home, request.run)
    elif site is None or not site.is_current(home):
        site = Site.from_store(home, request.run)
    sites[home.store] = site
    return site.answer(request, len(blob))


def _unpack(kind: type[Request], blob: bytes) -> Request:
    try:
        request = kind.unpack(blob)
    except ValueError:
        request = None
    if request is None or getattr(request, "version", protocol.VERSION) != protocol.VERSION:
        raise RefusalError(
            f"it reads only requests of protocol {protocol.VERSION}",
            "Install one version of fedsift everywhere.",
        )
    return request


for _kind in protocol.REQUESTS:
    _category, _action = _kind.message_type.split(".")
    getattr(app, _category)(_action)(partial(answer, _kind))

"""A site: the Flower ClientApp.

app.py         Flower messages in, replies out
site.py        the one Site, with a handler for each request
terms.py       which terms the owner accepts, and which requests those allow
screening.py   the values and rows that may be summarised
release.py     the one exit, which every reply passes
"""

from client_app.app import app

__all__ = ["app"]

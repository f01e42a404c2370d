"""A site: the Flower ClientApp."""

from client_app.app import app

__all__ = ["app"]

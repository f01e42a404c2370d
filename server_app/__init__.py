"""The coordinator: the Flower ServerApp."""

from server_app.app import app

__all__ = ["app"]

"""The coordinator's messages: sending them, checking the replies, and counting their bytes."""

"""A record inside a Flower message. It is one blob, since Flower makes a request per array."""

from flwr.app import ConfigRecord, RecordDict


def wrap(blob: bytes) -> RecordDict:
    return RecordDict({"fedsift": ConfigRecord({"record": blob})})


def unwrap(content: RecordDict) -> bytes:
    """The blob in a message. Raises ValueError if it holds anything else."""
    record = content.config_records.get("fedsift")
    blob = record.get("record") if record and len(content) == len(record) == 1 else None
    if not isinstance(blob, bytes):
        raise ValueError("the message is not a fedsift record")
    return blob

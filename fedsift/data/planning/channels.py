"""Which of a recording's columns belong to one sensor, by their headers and its file's name."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import NamedTuple

from fedsift.data.formats.names import BRACKETED_UNIT, unit_of


class _Unit(NamedTuple):
    spellings: str
    sensor: str
    size: float
    """In m/s², rad/s or µT."""


_SENSORS = {
    "acc": r"acc|accel|accelerometer|acceleration",
    "gyro": r"gyr|gyro|gyroscope",
    "mag": r"mag|magn|magnetometer",
}
_OTHER_SENSORS = re.compile(
    r"\w*(accel|gyro|magnet|gravity|orientation|quaternion|euler|baro|rotation)\w*"
    r"|linear|linacc|hr|heartrate|eda|gsr|ppg|bvp|ecg|emg|eeg|spo2|temp|temperature|pressure|gps"
)
_RAW = re.compile(
    r"(?<![a-z])(acc|accel|gyro?|magn?|e[cemo]g|ppg|bvp|vib|ch|chan|channel|electrode|sensor|adc)"
    r"([xyz]|erometer|eration|scope|ration)?(?![a-z])"
)
_SUMMARY = re.compile(r"mean|avg|std|var|min|max|median|rms|energy|skew|kurt|peak|result|rest")
_UNITS = {
    "g": _Unit("g", "acc", 9.80665),
    "mg": _Unit("mg", "acc", 0.00980665),
    "m/s²": _Unit(r"m/\(?s.*2\)?|m/s²|m/s/s", "acc", 1),
    "deg/s": _Unit(r"(deg|°)/s(ec)?|dps", "gyro", math.pi / 180),
    "rad/s": _Unit(r"rad/s(ec)?", "gyro", 1),
    "µT": _Unit(r"[uµμ]t", "mag", 1),
    "nT": _Unit("nt", "mag", 0.001),
    "gauss": _Unit("gauss", "mag", 100),
}


def known_unit(name: str, units: Mapping[str, str]) -> str:
    """The unit that a header, or the row below it, states, if it is a motion sensor's."""
    stated = _stated_unit(name, units)
    for symbol, unit in _UNITS.items():
        if re.fullmatch(unit.spellings, stated):
            return symbol
    return ""


def conversion(unit: str, wanted: str) -> float:
    """The factor from one unit to another. 1 unless both are known, and of one kind of sensor."""
    if unit and wanted and _UNITS[unit].sensor == _UNITS[wanted].sensor:
        return _UNITS[unit].size / _UNITS[wanted].size
    return 1


def _stated_unit(name: str, units: Mapping[str, str]) -> str:
    return unit_of(name) or units.get(name, "").casefold().strip("()[]")


def is_axis(name: str) -> bool:
    return any(word in ("x", "y", "z") for word in _words(name))


def is_sensor(name: str) -> bool:
    """Whether a header is that of a sensor's raw channel, and not of a figure made from it."""
    return not _SUMMARY.search(name) and bool(_RAW.search(name) or is_axis(name))


def modalities(
    names: Collection[str], units: Mapping[str, str], file: PurePath
) -> dict[str, dict[str, str]]:
    """For each modality, its channels' names and their columns, in alphabetical order."""
    if "".join(names).isdigit():  # the file has no header
        return {"signal": {name: name for name in sorted(names)}} if names else {}
    bare_names = Counter("_".join(_words(name)) for name in names)
    file_sensors = _sensors_in(file)
    # The file's name does not tell a column's sensor if it speaks of two motion sensors.
    by_file = "_".join(file_sensors) if len(_SENSORS.keys() & file_sensors) < 2 else ""
    columns: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        words = _with_axis_apart(name, bare_names)
        axis = next((word for word in reversed(words) if word in ("x", "y", "z")), "")
        if axis or words == ["value"]:
            rest = [word for word in words if word not in (axis, "axis")] if axis else []
            by_header = "_".join(_sensor(word) or word for word in rest)
            unit = known_unit(name, units)
            by_unit = _UNITS[unit].sensor if unit else ""
            if bare_names["_".join(words)] > 1:  # only their units tell these columns apart
                modality = by_header or by_unit or _stated_unit(name, units)
            else:
                modality = by_header or by_file or by_unit or ("axes" if axis else "value")
            channel = f"{modality}_{axis}" if axis else modality
        else:
            channel = "_".join(words) or name
            modality = "_".join(words[:-1]) or channel
        if channel in columns[modality]:
            channel = name
        columns[modality][channel] = name
    return {modality: dict(sorted(channels.items())) for modality, channels in columns.items()}


def _with_axis_apart(name: str, bare_names: Collection[str]) -> list[str]:
    """A header's words, with 'accx' as 'acc' and 'x' if two of accx, accy and accz are there."""
    words = _words(name)
    *stem, last = words or [name]
    if len(last) > 1 and last[-1] in "xyzw":
        siblings = ["_".join([*stem, last[:-1] + axis]) for axis in "xyz"]
        if sum(sibling in bare_names for sibling in siblings) > 1:
            return [*stem, last[:-1], last[-1]]
    return words


def _sensors_in(file: PurePath) -> list[str]:
    """The sensors that a file's name speaks of, or else its folders' names."""
    for text in (file.stem, str(file.parent)):
        words = re.findall(r"[^\W_]+", text.casefold())
        if sensors := list(filter(None, map(_sensor, words))):
            return list(dict.fromkeys(sensors))
    return []


def recording_name(file: PurePath, modalities: Collection[str]) -> str:
    """What is left of a file's path without its sensors and its rate: the same for each sensor."""
    text = re.sub(r"[\d.]+ ?hz", "", str(file.with_suffix("")).casefold())
    dropped = {word for modality in modalities for word in _words(modality)}
    dropped |= {"labels", "label", "annotations", "annotation", "events", "diary", "activities"}
    words = re.findall(r"[^\W_]+", text)
    return " ".join(word for word in words if word not in dropped and not _sensor(word))


def _sensor(word: str) -> str:
    """The usual name of the sensor that a word means. Empty if it means none."""
    for name, spellings in _SENSORS.items():
        if re.fullmatch(spellings, word):
            return name
    return word if _OTHER_SENSORS.fullmatch(word) else ""


def _words(name: str) -> list[str]:
    """Split a header into words, without its unit."""
    bare = BRACKETED_UNIT.sub("", name)
    return [word for word in re.split(r"[ _\-]+|\.(?=[xyz]$)", bare) if word]

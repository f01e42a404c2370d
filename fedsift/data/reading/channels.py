"""Which of a recording's columns belong to one sensor, by their headers and its file's name."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import PurePath

_UNIT = re.compile(r"\s*[(\[](.*)[)\]]\s*$")
_SENSORS = {
    "acc": r"acc|accel|accelerometer|acceleration",
    "gyro": r"gyr|gyro|gyroscope",
    "mag": r"mag|magn|magnetometer",
}
_OTHER_SENSORS = re.compile(
    r"\w*(accel|gyro|magnet|gravity|orientation|quaternion|euler|baro|rotation)\w*"
    r"|linear|linacc|hr|heartrate|eda|gsr|ppg|bvp|ecg|emg|eeg|spo2|temp|temperature|pressure|gps"
)
_UNITS = {  # its spellings, its sensor, and its size
    "g": ("g", "acc", 9.80665),
    "mg": ("mg", "acc", 0.00980665),
    "m/s²": (r"m/\(?s.*2\)?|m/s²|m/s/s", "acc", 1),
    "deg/s": (r"(deg|°)/s(ec)?|dps", "gyro", math.pi / 180),
    "rad/s": (r"rad/s(ec)?", "gyro", 1),
    "µT": (r"[uµμ]t", "mag", 1),
    "nT": ("nt", "mag", 0.001),
    "gauss": ("gauss", "mag", 100),
}


def unit_of(name: str) -> str:
    return match[1] if (match := _UNIT.search(name)) else ""


def known_unit(name: str, units: Mapping[str, str]) -> str:
    """The unit that a header, or the row below it, states, if it is a motion sensor's."""
    unit = _stated(name, units)
    return next((each for each, about in _UNITS.items() if re.fullmatch(about[0], unit)), "")


def conversion(own: str, wanted: str) -> float:
    """1 unless both are known units of one kind."""
    same_kind = own and wanted and _UNITS[own][1] == _UNITS[wanted][1]
    return _UNITS[own][2] / _UNITS[wanted][2] if same_kind else 1


def _stated(name: str, units: Mapping[str, str]) -> str:
    return unit_of(name) or units.get(name, "").casefold().strip("()[]")


def is_axis(name: str) -> bool:
    return bool({"x", "y", "z"} & {*_words(name)})


def modalities(
    names: Collection[str], units: Mapping[str, str], file: PurePath
) -> dict[str, dict[str, str]]:
    """For each modality, its channels' names and their columns, in alphabetical order."""
    bare = Counter("_".join(_words(name)) for name in names)
    found: dict[str, dict[str, str]] = defaultdict(dict)
    sensors = sensors_in(file)
    for name in names:
        words, unit = _words(name), _stated(name, units)
        *stem, last = words or [name]
        if (
            len(last) > 1
            and sum("_".join([*stem, last[:-1] + a]) in bare for a in "xyz") > 1
            and last[-1] in "xyzw"
        ):
            words = [*stem, last[:-1], last[-1]]  # accx, accy
        axis = next((word for word in reversed(words) if word in ("x", "y", "z")), "")
        rest = [word for word in words if word not in (axis, "axis")]
        if not (axis or words == ["value"]):
            spelled = "_".join(words) or name
            modality, channel = "_".join(words[:-1]) or spelled, spelled
        else:
            by_unit = _UNITS[known][1] if (known := known_unit(name, units)) else ""
            several = bare["_".join(words)] > 1
            by_file = "_".join(sensors) if not several and len({*sensors} & {*_SENSORS}) < 2 else ""
            named = "_".join(_sensor(word) or word for word in rest) if axis else ""
            modality = (
                named or by_file or by_unit or (unit if several else "axes" if axis else "value")
            )
            channel = f"{modality}_{axis}" if axis else modality
        found[modality][name if channel in found[modality] else channel] = name
    return {modality: dict(sorted(own.items())) for modality, own in found.items()}


def legacy_modalities(names: Collection[str]) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for spelled, name in sorted((re.sub(r"[ \-]+", "_", name), name) for name in names):
        found[spelled.rpartition("_")[0] or spelled][spelled] = name
    return dict(found)


def sensors_in(file: PurePath) -> list[str]:
    """The sensors that a file's name speaks of, or else its folders' names."""
    for text in (file.stem, str(file.parent)):
        if found := list(filter(None, map(_sensor, re.findall(r"[^\W_]+", text.casefold())))):
            return list(dict.fromkeys(found))
    return []


def take_of(file: PurePath, own: Collection[str]) -> str:
    """What is left of a file's path without its sensors and its rate: the same for each sensor."""
    text = re.sub(r"[\d.]+ ?hz", "", str(file.with_suffix("")).casefold())
    known = {"labels", "label", "annotations", *(word for name in own for word in _words(name))}
    return " ".join(w for w in re.findall(r"[^\W_]+", text) if w not in known and not _sensor(w))


def _sensor(word: str) -> str:
    usual = next((name for name, words in _SENSORS.items() if re.fullmatch(words, word)), "")
    return usual or word * bool(_OTHER_SENSORS.fullmatch(word))


def _words(name: str) -> list[str]:
    return [word for word in re.split(r"[ _\-]+|\.(?=[xyz]$)", _UNIT.sub("", name)) if word]

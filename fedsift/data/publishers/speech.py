"""MELD."""

from pathlib import Path

import pandas as pd

from fedsift.data.columns import Column, Media
from fedsift.data.samples import Samples
from fedsift.values import Reading

_CLIPS = {
    "train": "train_splits",
    "dev": "dev_splits_complete",
    "test": "output_repeated_splits_test",
}
_MIN_UTTERANCES = 100


def meld(root: Path, reading: Reading) -> dict[str, Samples]:
    """Read MELD, with a site per speaker who has 100 training utterances, and one for the rest.

    The publisher's `dev` part is trained on. Where a clip's sound has been extracted beside it,
    as `diaN_uttM.wav`, it is the `audio` modality. Each part may lie in a folder of its name.
    """

    def place(part: str, name: str) -> str:
        return f"{part}/{name}" if (root / part / name).exists() else name

    files = {part: root / place(part, f"{part}_sent_emo.csv") for part in _CLIPS}
    folders = {part: place(part, name) for part, name in _CLIPS.items()}
    parts = [pd.read_csv(file, na_filter=False).assign(part=part) for part, file in files.items()]
    lines = pd.concat(parts, ignore_index=True)
    utterances = lines["Speaker"].map(parts[0]["Speaker"].value_counts())
    site_names = lines["Speaker"].where(utterances >= _MIN_UTTERANCES, "others")
    sites = {}
    for speaker, rows in lines.groupby(site_names):
        keys = zip(rows["part"], rows["Dialogue_ID"], rows["Utterance_ID"], strict=True)
        clips = [f"{folders[part]}/dia{dialogue}_utt{turn}" for part, dialogue, turn in keys]
        paths = [root / f"{clip}.wav" for clip in clips]
        sounds = [Media(path) if path.exists() else None for path in paths]
        columns = {"audio": Column.of_items("audio", sounds)} if any(sounds) else {}
        sites[str(speaker)] = Samples(
            source=str(root),
            ids=clips,
            labels=[(emotion,) for emotion in rows["Emotion"]],
            columns=columns | {"text": Column.of_items("text", list(rows["Utterance"]))},
            test=(rows["part"] == "test").to_numpy(),
        )
    return sites

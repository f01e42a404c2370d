"""Embedders, encoders and a site's finished model. Every model here is built on the spot."""

import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
import transformers

import fedsift
from fedsift.data.columns import Media
from fedsift.errors import UserError
from fedsift.models.bank import bank_for
from fedsift.models.precision import Int8Linear
from fedsift.models.pretrained import Pretrained
from fedsift.storage.models import open_model, save_model
from tests.support import models
from tests.support.data import CLASSES, picture, waves, write_images, write_signals, write_site
from tests.support.pretrained import bert, timm_folder, vit, whisper
from tests.support.runs import TINY, run


@pytest.mark.parametrize("make", [vit, timm_folder])
def test_a_local_folder_embeds_alike_in_any_batch_and_precision(tmp_path, make):
    files = [Media(path) for path in sorted(write_images(tmp_path / "data").glob("a/*/*"))]
    folder = make(tmp_path / "model")
    exact, fast = (Pretrained("image", folder, reduce) for reduce in (False, True))
    assert exact.identity == fast.identity
    reference, found = exact.embed(files), fast.embed(files)
    assert found.shape == (16, fast.width)
    assert np.linalg.norm(found - reference) < 0.05 * np.linalg.norm(reference)
    assert fast.embed(files[3:4])[0] == pytest.approx(found[3], abs=1e-2)


def test_text_and_sound_embed_alike_in_sixteen_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "fedsift.models.pretrained.reduce_precision", lambda *_, **__: torch.bfloat16
    )
    soundfile.write(tmp_path / "tone.wav", np.sin(np.arange(4000) * 0.3), 8000)
    cases = [("text", bert, CLASSES[0]), ("audio", whisper, Media(tmp_path / "tone.wav"))]
    for kind, make, sample in cases:
        folder = make(tmp_path / kind)
        exact, fast = (Pretrained(kind, folder, reduce).embed([sample]) for reduce in (False, True))
        assert 0 < np.linalg.norm(fast - exact) < 0.05 * np.linalg.norm(exact)


def test_preprocessing_is_part_of_an_embedders_identity(tmp_path):
    folders = [vit(tmp_path / "a"), vit(tmp_path / "b"), vit(tmp_path / "c", mean=0.4)]
    same, again, other = (Pretrained("image", folder, False).identity for folder in folders)
    assert same == again != other


@pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="this CPU has no 8-bit instructions")
@torch.no_grad()
def test_an_outsized_channel_does_not_ruin_eight_bits():
    torch.manual_seed(0)
    linear, scales = torch.nn.Linear(128, 128), torch.tensor([200.0] + [1] * 127)
    linear.weight[:, 0] /= 200
    layer = Int8Linear(linear)
    layer(torch.randn(50, 128) * scales)
    inputs = torch.randn(50, 128) * scales
    assert (layer(inputs) - linear(inputs)).norm() < 0.03 * linear(inputs).norm()


def test_each_sample_is_embedded_once(tmp_path):
    data = write_images(tmp_path / "data")
    run(data, embedder=TINY)
    models.calls.clear()
    run(data, embedder=TINY, seed=1, strategy="fmcl")
    assert not models.calls
    picture(np.random.default_rng(9), 0).save(data / "a" / "red" / "0.png")
    run(data, embedder=TINY)
    assert sum(models.calls) == 1


def test_the_bank_is_frozen_and_takes_any_length():
    signals = [np.sin(np.arange(2 * n, dtype="f4")).reshape(n, 2) for n in (64, 1, 5, 64)]
    embeddings = bank_for(2).embed(signals)
    assert np.isfinite(embeddings).all()
    assert embeddings[3] == pytest.approx(bank_for(2).embed(signals[:1])[0], abs=1e-5)
    # Saved models depend on these kernels. Changing them needs a new identity and a migration.
    assert (bank_for(2).identity, float(embeddings[0].sum())) == (
        "bank-1",
        pytest.approx(-32.386, abs=0.01),
    )


def test_a_text_model_without_its_tokenizer_is_refused(tmp_path):
    bert(tmp_path)
    for file in [*tmp_path.glob("tokenizer*"), *tmp_path.glob("vocab*")]:
        file.unlink()
    with pytest.raises(UserError, match="tokenizer's files are missing"):
        Pretrained("text", str(tmp_path), reduce=False)


def test_a_tokenizer_that_is_not_cached_yet_is_downloaded(tmp_path, monkeypatch):
    real = transformers.AutoTokenizer.from_pretrained

    def hub(name, local_files_only=False, **_):
        return transformers.BertTokenizer() if local_files_only else real(name)

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", hub)
    first, second = Pretrained("text", bert(tmp_path), reduce=False).embed(CLASSES[:2])
    assert not np.allclose(first, second)


@pytest.mark.parametrize("encoder", ["lstm", "mlp", "head"])
def test_encoders_for_signals_learn(signals, encoder):
    assert run(signals, strategy="fedavg", encoder=encoder, rounds=4).summary["accuracy"] > 0.9


@pytest.mark.parametrize("encoder", ["resnet9", "test_resnet"])
def test_encoders_that_read_pixels_learn(tmp_path, encoder):
    data = write_images(tmp_path / "data", {"a": [0, 1]}, n=15)
    settings = {
        "encoder": encoder,
        "image_size": 16,
        "epochs": 6,
        "rounds": 3,
        "learning_rate": 0.001,
    }
    assert run(data, strategy="local", embedder=TINY, **settings).summary["accuracy"] > 0.8


@pytest.mark.parametrize(("encoder", "hint"), [("cnnn", "cnn"), ("resnet9", "reads no signal")])
def test_an_encoder_that_fits_nothing_is_named(signals, encoder, hint):
    with pytest.raises(UserError, match=hint):
        run(signals, encoder=encoder)


@pytest.mark.parametrize("strategy", ["sift", "mfedmc", "fl-fd", "mmfed"])
def test_all_five_kinds_train_together_with_gaps(tmp_path, strategy):
    rng = np.random.default_rng(0)
    for site in ("a", "b"):
        folder = tmp_path / "data" / site
        folder.mkdir(parents=True)
        rows = ["label,scan,voice,pulse,note,age"]
        for row in range(30):
            label = row % 3
            picture(rng, label).save(folder / f"{row}.png")
            tone = np.sin(np.arange(4000) * 0.3 * (label + 1)) + rng.normal(size=4000) / 9
            soundfile.write(folder / f"{row}.wav", tone / 2, 8000)
            np.save(folder / f"{row}.npy", waves(rng, [label], length=20 + row)[0])
            cells = [
                f"{row}.png",
                f"{row}.wav",
                f"{row}.npy",
                CLASSES[label],
                str(label + rng.random()),
            ]
            cells[row % 5] = ""
            rows.append(",".join([CLASSES[label], *cells]))
        (folder / "samples.csv").write_text("\n".join(rows))
    embedders = {
        "text_embedder": bert(tmp_path / "text"),
        "audio_embedder": whisper(tmp_path / "audio"),
    }
    done = run(tmp_path / "data", strategy=strategy, embedder=TINY, rounds=6, epochs=4, **embedders)
    assert done.summary["accuracy"] > 0.9
    model = fedsift.load(done.out / "sites/a/model")
    assert model.modalities == ["note", "pulse", "scan", "table", "voice"]
    assert model.predict(tmp_path / "data/b").labels[:3] == CLASSES


@pytest.mark.parametrize("strategy", ["fedavg", "fmcl", "mfedmc", "sift"])
def test_several_labels_per_sample(tmp_path, strategy):
    rng = np.random.default_rng(0)
    for site in range(4):
        targets = rng.random((80, 3)) < 0.4
        signal = rng.normal(size=(80, 32, 3)) + 2 * targets[:, None]
        arrays = {"acc": signal, "gyro": None, "label": targets}
        write_site(tmp_path / "data" / f"s{site}.npz", 0, **arrays)
    done = run(tmp_path / "data", strategy=strategy, rounds=10, epochs=4)
    assert done.summary["accuracy"] > 0.85 > 0.5 > done.summary["majority_accuracy"]
    found = fedsift.load(done.out / "sites/s0/model").predict(
        {"acc": np.tile([2, 0, 2], (1, 32, 1)) + signal[:1] - 2 * targets[:1, None]}
    )
    assert found.labels == ["0|2"]


@pytest.mark.parametrize("strategy", ["sift", "mfedmc", "fmcl", "harmony", "ifca", "local"])
def test_a_model_folder_gives_the_summarys_accuracy(tmp_path, strategy):
    split = np.array(["train"] * 30 + ["test"] * 60)
    noisy = np.random.default_rng(0).normal(size=(90, 32, 3)) * 9 + np.arange(90)[:, None, None] % 3
    data = write_signals(tmp_path / "data", n=90, split=split)
    write_site(data / "s1.npz", 1, n=90, split=split, acc=noisy, gyro=noisy[..., :2] + 1)
    done = run(data, strategy=strategy)
    folder = shutil.move(done.out / "sites/s1/model", tmp_path / "elsewhere")
    assert sorted(path.suffix for path in folder.iterdir()) == [".json", ".md", ".safetensors"]
    found = fedsift.load(folder).predict(data / "s1.npz")
    right = np.array(found.labels) == np.load(data / "s1.npz")["label"]
    assert right[30:].mean() == done.summary["sites"]["s1"]["accuracy"] < 1
    assert found.probabilities.sum(axis=1) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("strategy", ["sift", "mfedmc", "fedavg"])
def test_a_model_answers_with_a_modality_missing(signals, strategy):
    model = fedsift.load(run(signals, strategy=strategy, rounds=6).out / "sites/s0/model")
    fresh = waves(np.random.default_rng(99), [0, 1, 2] * 10)
    assert np.mean(np.array(model.predict({"acc": fresh}).labels) == CLASSES * 10) > 0.8
    with pytest.raises(UserError, match=r"\(30, 32, 2\). Give \(time, 3\)"):
        model.predict({"acc": fresh[..., :2]})
    with pytest.raises(UserError, match="any of: acc, gyro"):
        model.predict({"other": fresh})


def test_a_tables_columns_are_matched_by_name(tmp_path):
    rng = np.random.default_rng(0)
    heavy = np.arange(40) % 2
    table = pd.DataFrame({"Weight": 60 + 30 * heavy + rng.random(40), "age": 60 + rng.random(40)})
    (tmp_path / "site").mkdir()
    table.assign(label=heavy).to_csv(tmp_path / "site/samples.csv", index=False)
    model = fedsift.load(run(tmp_path / "site", accept="weight").out / "sites/site/model")
    for given in (table, table[["Weight"]], table[["age", "Weight"]].to_numpy()):
        found = model.predict({"table": given})
        assert found.labels == [str(label) for label in heavy]
    assert "taken to be age, weight" in found.notes[0]


def test_probabilities_are_calibrated_on_a_hard_task(tmp_path):
    def table(rng, n):
        labels = rng.choice(3, n, p=[0.7, 0.2, 0.1])
        return rng.normal(size=(n, 8)) + 1.2 * np.eye(8)[labels], np.array(CLASSES)[labels]

    rng = np.random.default_rng(0)
    for site in range(5):
        features, labels = table(rng, 200)
        write_site(tmp_path / "data" / f"s{site}.npz", 0, acc=features, gyro=None, label=labels)
    model = fedsift.load(run(tmp_path / "data", rounds=8).out / "sites/s0/model")
    features, labels = table(rng, 3000)
    found = model.predict({"acc": features})
    assert found.probabilities.max(axis=1).mean() == pytest.approx(
        np.mean(found.labels == labels), abs=0.05
    )


def test_narrow_numbers_do_not_tip_a_close_call(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "fedsift.models.pretrained.reduce_precision", lambda *_, **__: torch.bfloat16
    )
    data = write_images(tmp_path / "data", {"a": [0, 1], "b": [0, 1]})
    folder = run(data, rounds=0, embedder=str(vit(tmp_path / "vit"))).out / "sites/a/model"
    model, rng = open_model(folder), np.random.default_rng(0)
    save_model(model.but(reading=model.reading.but(precision="float32")), tmp_path / "exact")
    red, green = (np.array(picture(rng, label), "f4") for label in (0, 1))
    mixed = [share * red + (1 - share) * green for share in np.linspace(0, 1, 200)]
    fast, exact = (fedsift.load(each).predict(mixed) for each in (folder, tmp_path / "exact"))
    same = (fast.probabilities == exact.probabilities).all(axis=1)
    close = np.ptp(exact.probabilities, axis=1) < 0.2
    assert fast.labels == exact.labels and close.any() and same[close].all() and not same.all()

"""Each family of model embeds as its makers mean it to. The oracle is the model itself."""

import json
import shutil
from pathlib import PureWindowsPath

import numpy as np
import pytest
import soundfile
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

from fedsift.common.references import is_reference
from fedsift.data.columns import Media
from fedsift.errors import UserError
from fedsift.models.precision import Int8Linear
from fedsift.models.pretrained import Pretrained, loading
from fedsift.values import RULES
from tests.support.data import picture
from tests.support.pretrained import SMALL, bert, vit, whisper
from tests.support.sheets import save

PATCHES = {"image_size": 32, "patch_size": 8, **SMALL}
SWIN = {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4}


@pytest.fixture
def scan(tmp_path):
    picture(np.random.default_rng(0), 0, side=32).save(tmp_path / "scan.png")
    return Media(tmp_path / "scan.png")


def pixels(scan, mean=0.5, std=0.5):
    return (torch.tensor(np.array(Image.open(scan.path))).permute(2, 0, 1)[None] / 255 - mean) / std


def embedded(kind, name, *samples, rules=RULES):
    return Pretrained(kind, str(name), reduce=False, rules=rules).embed(samples)


def starts_with(vectors, expected):
    return vectors[0, : expected.shape[1]] == pytest.approx(expected[0].detach().numpy(), abs=1e-3)


def saved(model, folder, **processing):
    model.eval().save_pretrained(folder)
    size = {"height": 32, "width": 32}
    transformers.ViTImageProcessor(size=size, **processing).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "sizes"), [("SiglipVision", PATCHES), ("Swin", SWIN), ("CLIPVision", PATCHES)]
)
def test_a_model_is_pooled_in_its_own_way(tmp_path, scan, family, sizes):
    model = getattr(transformers, f"{family}Model")(
        getattr(transformers, f"{family}Config")(**sizes)
    )
    vectors = embedded("image", saved(model, tmp_path / "model"), scan)
    assert starts_with(vectors, model(pixels(scan)).pooler_output)
    format_1 = embedded("image", tmp_path / "model", scan, rules=0)
    assert starts_with(format_1, model(pixels(scan)).last_hidden_state[:, 0])


def test_a_masked_autoencoder_sees_the_whole_image(tmp_path, scan):
    model = transformers.ViTMAEModel(transformers.ViTMAEConfig(**PATCHES))
    vectors = embedded("image", saved(model, tmp_path / "model"), scan, scan)
    model.config.mask_ratio = 0.0
    assert (vectors[0] == vectors[1]).all()
    assert starts_with(vectors, model(pixels(scan)).last_hidden_state[:, 0])


def test_a_processor_that_does_not_normalise_is_obeyed(tmp_path, scan):
    model = transformers.ViTModel(transformers.ViTConfig(**PATCHES))
    vectors = embedded("image", saved(model, tmp_path / "model", do_normalize=False), scan)
    assert starts_with(vectors, model(pixels(scan, 0, 1)).last_hidden_state[:, 0])


def test_an_identity_does_not_depend_on_how_the_library_lays_a_model_out(tmp_path, monkeypatch):
    before = Pretrained("image", vit(tmp_path), False).identity
    load = transformers.AutoModel.from_pretrained

    def later_version(*arguments, **options):
        model = load(*arguments, **options)
        model.pooler, model.added = None, nn.Linear(3, 3)
        return model

    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", later_version)
    assert Pretrained("image", str(tmp_path), False).identity == before
    weights = load_file(tmp_path / "model.safetensors")
    weights["embeddings.cls_token"] = weights["embeddings.cls_token"] + 1
    save_file(weights, tmp_path / "changed", {"format": "pt"})
    shutil.move(tmp_path / "changed", tmp_path / "model.safetensors")
    assert Pretrained("image", str(tmp_path), False).identity != before


def test_a_hub_model_takes_the_arguments_of_its_card(tmp_path, scan, monkeypatch):
    """As with UNI, the weights fit only a model that is built with layer scales."""
    model = timm.create_model("test_vit", init_values=1e-5, img_size=32, num_classes=0).eval()
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_args": {}}))
    monkeypatch.setattr(
        timm.models._hub, "hf_hub_download", lambda repo_id, filename, **_: str(tmp_path / filename)
    )
    name = "hf-hub:lab/model?init_values=1e-5&img_size=32"
    assert not is_reference(name)
    assert starts_with(embedded("image", name, scan), model(pixels(scan)))
    with pytest.raises(UserError, match="arguments that its model card names"):
        embedded("image", "hf-hub:lab/model", scan)


@pytest.mark.parametrize("query", ["checkpoint_path=1", "act_layer=os.system", "depth=[1]"])
def test_an_argument_can_name_no_file_and_no_code(query):
    with pytest.raises(UserError, match="is not allowed"):
        embedded("image", f"test_vit?{query}")


def described():
    module = nn.Flatten()
    module.pretrained_cfg = {"input_size": (3, 32, 32), "mean": (0.1,) * 3, "std": (2.0,) * 3}
    return module


def test_a_factorys_own_preprocessing_is_used(scan):
    vectors = embedded("image", f"{__name__}:described", scan)
    assert starts_with(vectors, pixels(scan, 0.1, 2).flatten(1))


def test_a_sentence_model_has_its_own_pooling_and_length(tmp_path):
    folder, text = bert(tmp_path), "run walk rest rest run"
    model = transformers.BertModel.from_pretrained(folder)
    whole, cut = (model(torch.tensor([ids]))[0] for ids in ([2, 6, 7, 5, 5, 6, 3], [2, 6, 7, 3]))
    assert starts_with(embedded("text", folder, text, "run"), whole.mean(1))
    steps = {"Transformer": "", "Pooling": "pool", "Normalize": "unit"}
    (tmp_path / "pool").mkdir()
    for name, content in {
        "modules.json": [{"type": f"models.{kind}", "path": path} for kind, path in steps.items()],
        "sentence_bert_config.json": {"max_seq_length": 4},
        "pool/config.json": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
    }.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert starts_with(embedded("text", folder, text, "run"), nn.functional.normalize(cut[:, 0]))
    assert starts_with(embedded("text", folder, text, "run", rules=0), whole.mean(1))


@pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="this CPU has no 8-bit instructions")
@torch.no_grad()
def test_in_eight_bits_a_text_does_not_depend_on_its_neighbours():
    torch.manual_seed(0)
    linear, rows = nn.Linear(128, 128), torch.randn(9, 128) * torch.logspace(-1, 2, 9)[:, None]
    layer = Int8Linear(linear, by_row=True)
    layer(rows)
    assert torch.allclose(layer(rows)[:1], layer(rows[:1]))
    assert ((layer(rows) - linear(rows)).norm(dim=1) < 0.03 * linear(rows).norm(dim=1)).all()


def test_whisper_works_on_a_sound_and_not_on_its_padding(tmp_path):
    short, padded = (Pretrained("audio", whisper(tmp_path), False, rules) for rules in (RULES, 0))
    padded.loaded.module.load_state_dict(short.loaded.module.state_dict())
    frames = []
    short.loaded.module.conv1.register_forward_hook(lambda _, x, __: frames.append(x[0].shape[-1]))
    for seconds in (0.2, 1):
        soundfile.write("tone.wav", np.sin(np.arange(16_000 * seconds) * 0.3), 16_000)
        vectors = short.embed([Media(tmp_path / "tone.wav")])
    assert frames == [70, 100]
    assert vectors == pytest.approx(padded.embed([Media(tmp_path / "tone.wav")]), abs=1e-4)


# ---- The hub ----


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A cache with two revisions of owner/vit and one without safetensors, and no network."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--owner--vit"
    for digit, mean in (("a", 0.5), ("b", 0.1), ("c", 0.5)):
        vit(repository / "snapshots" / (40 * digit), mean)
    (repository / "snapshots" / (40 * "c") / "model.safetensors").unlink()
    for name in ("model.safetensors", "model.safetensors.index.json"):
        save(repository / ".no_exist" / (40 * "c") / name, "")
    save(repository / "refs/main", 40 * "a")
    return repository / "snapshots"


def test_a_revision_can_be_pinned(hub, scan):
    latest, pinned = (
        embedded("image", name, scan) for name in ("owner/vit", f"owner/vit@{40 * 'b'}")
    )
    assert pinned == pytest.approx(embedded("image", hub / (40 * "b"), scan))
    assert not np.allclose(latest, pinned, atol=0.01)


def test_a_model_that_is_not_here_is_blamed_on_the_network(hub, scan):
    with pytest.raises(UserError, match=r"huggingface\.co cannot be reached"):
        embedded("image", "owner/other", scan)


def test_the_hub_is_never_asked_to_convert_weights(hub, scan, monkeypatch):
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", pytest.fail)
    with pytest.raises(UserError, match="no weights as safetensors"):
        embedded("image", f"owner/vit@{40 * 'c'}", scan)


def test_a_hubs_name_keeps_its_slash_on_windows(monkeypatch):
    monkeypatch.setattr(loading, "Path", PureWindowsPath)
    assert loading.expanded("owner/name") == "owner/name"

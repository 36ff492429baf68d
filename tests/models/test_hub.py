"""Hub models against their own libraries, from local folders and a hand-made offline cache."""

import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

import skipscope
from skipscope import InputError, ModelError, load_model
from skipscope.data import load_data, prepare, sample_batch
from skipscope.data.images import read_image
from skipscope.models.hub import read_weights_metadata
from skipscope.training import classify_images as classifying

SQUARE, LARGER, SHORT = {"height": 32, "width": 32}, {"height": 40, "width": 40}, {"shortest_edge": 36}
PROCESSORS = {
    "ViT": {"size": SQUARE},
    "DeiT": {"size": LARGER, "crop_size": SQUARE},
    "ConvNext": {"size": {"shortest_edge": 32}},
    "ConvNext at 384": {},
    "Bit": {"size": SHORT, "crop_size": SQUARE},
    "Levit": {"size": {"shortest_edge": 32}, "crop_size": SQUARE},
    "Donut": {"size": SQUARE},  # which pads
    "MobileViT": {"size": SHORT, "crop_size": SQUARE},
    "EfficientNet": {"size": SQUARE, "rescale_offset": True, "rescale_factor": 1 / 127.5},
}
TAG = "test_resnet.r160_in1k"


def noise(width=75, height=50, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def as_batch(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]


def vit(**options):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ViTConfig(**sizes, image_size=32, initializer_range=0.3, **options)
    return transformers.ViTForImageClassification(config).eval()


def processor_for(name):
    return getattr(transformers, f"{name.split()[0]}ImageProcessor")(**PROCESSORS[name])


def saved(folder, model, processor="ViT", **options):
    model.save_pretrained(folder, **options)
    processor_for(processor).save_pretrained(folder)
    return folder


def timm_folder(folder, num_classes=3, **config):
    model = timm.create_model(TAG, num_classes=num_classes, zero_init_last=False)
    model(torch.randn(2, 3, 32, 32))
    folder.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    config = model.pretrained_cfg | {"input_size": [3, 32, 32], "hf_hub_id": None} | config
    settings = {"architecture": "test_resnet", "num_classes": num_classes, "pretrained_cfg": config}
    (folder / "config.json").write_text(json.dumps(settings))
    return model.eval()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Goes offline, and gives the folder of a repository's revision in an empty cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def folder(name, revision="main"):
        home, commit = tmp_path / f"models--{name.replace('/', '--')}", revision.encode().hex().ljust(40, "0")
        (home / "refs").mkdir(parents=True, exist_ok=True)
        (home / "refs" / revision).write_text(commit)
        return home / "snapshots" / commit

    return folder


@pytest.mark.parametrize("name", PROCESSORS)
def test_files_and_arrays_are_prepared_as_by_the_image_processor(name, tmp_path):
    card = read_weights_metadata(saved(tmp_path, vit(), name))
    assert card.notes == ()
    for seed, size in enumerate(np.random.default_rng(0).integers(41, 300, (4, 2))):
        (image := noise(*size, seed)).save(tmp_path / "photo.jpg")
        image = Image.open(tmp_path / "photo.jpg")
        theirs = processor_for(name)(image, return_tensors="pt").pixel_values
        read = read_image(tmp_path / "photo.jpg", card.preprocessing)[None]
        for batch in (read, as_batch(image), as_batch(image) / 255):
            torch.testing.assert_close(prepare(batch, card.preprocessing), theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["CLIPForImageClassification", "CLIPTextModel"])
def test_a_nested_config_gets_its_processor_only_for_images(architecture, tmp_path):
    transformers.CLIPConfig(architectures=[architecture]).save_pretrained(tmp_path)
    transformers.CLIPImageProcessor(size=SHORT, crop_size=SQUARE).save_pretrained(tmp_path)
    found = read_weights_metadata(tmp_path).preprocessing
    assert (found and found.shape) == ((3, 32, 32) if "Image" in architecture else None)


@pytest.mark.parametrize(
    ("mode", "size"), [("center", (32, 32)), ("center", (32, 24)), ("squash", (32, 32)), ("border", (32, 32))]
)
def test_timms_crop_modes(mode, size, tmp_path):
    timm_folder(tmp_path, crop_mode=mode, input_size=[3, *size])
    theirs = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    noise(77, 50).save(tmp_path / "photo.png")
    loaded = load_model(f"hf:{tmp_path}")
    inputs = prepare(read_image(tmp_path / "photo.png", loaded.preprocessing)[None], loaded.preprocessing)
    torch.testing.assert_close(inputs[0], transform(noise(77, 50)))
    assert torch.equal(loaded.model(inputs), theirs(inputs))


@pytest.mark.filterwarnings("ignore:the network is")
def test_every_command_and_a_later_run_use_the_processor(tmp_path):
    model, processor = vit(id2label={0: "a", 1: "b"}), processor_for("MobileViT")
    spec = f"hf:{saved(tmp_path / 'model', model, 'MobileViT')}"
    paths = [tmp_path / "photos" / "ab"[number // 3] / f"{number}.png" for number in range(6)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        noise(50 + 9 * number, seed=number).save(path)
    pixels = processor([Image.open(path) for path in paths], return_tensors="pt").pixel_values

    def loss(network):
        return nn.functional.cross_entropy(network(pixels).logits, torch.arange(6) // 3).item()

    loaded, data = load_model(spec), load_data(tmp_path / "photos")
    drawn = sample_batch(data, preprocessing=loaded.preprocessing).inputs  # in another order
    torch.testing.assert_close(drawn.sum(0), pixels.sum(0))
    assert skipscope.evaluate(spec, data).loss == pytest.approx(loss(model), abs=1e-5)
    best, _ = classifying.classify_images(loaded, paths, top=1)
    expected = model(pixels).logits.softmax(1).amax(1).tolist()
    assert [found[0].probability for found in best] == pytest.approx(expected, abs=1e-5)

    run = skipscope.train(spec, data, out=tmp_path / "run", epochs=1, validation=0, precision="float32")
    assert run.metrics["train_loss"] == pytest.approx(
        nn.functional.cross_entropy(
            model(pixels).logits, torch.arange(6) // 3, label_smoothing=run.recipe.label_smoothing
        ).item(),
        abs=1e-5,
    )
    (tmp_path / "model" / "preprocessor_config.json").unlink()
    assert load_model(tmp_path / "run").preprocessing == loaded.preprocessing
    assert skipscope.evaluate(tmp_path / "run", data).loss == pytest.approx(loss(run.model.eval()), abs=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_processor_type": "pipeline"}, "no other code is run"),
        ({"image_processor_type": "AutoImageProcessor"}, "no other code is run"),
        ({"auto_map": {"AutoImageProcessor": "code.Processor"}}, "only numbers"),
        ({"size": {"height": 10**6, "width": 10**6}}, "only numbers"),
        ({"size": {"depth": 3}}, "image processor failed"),
    ],
)
def test_a_stored_processor_chooses_no_code(change, message, tmp_path):
    preprocessing = read_weights_metadata(saved(tmp_path, vit())).preprocessing
    with pytest.raises(ModelError, match=message):
        prepare(as_batch(noise()), replace(preprocessing, processor=preprocessing.processor | change))


def test_a_long_strip_is_refused_before_a_processor_enlarges_it(tmp_path):
    with pytest.raises(InputError, match="Crop it"):
        prepare(
            as_batch(noise(50_000, 1)), read_weights_metadata(saved(tmp_path, vit(), "Bit")).preprocessing
        )


@pytest.mark.parametrize(
    "change",
    [
        {"image_processor_type": "OwnImageProcessor", "auto_map": {"AutoImageProcessor": "code.Own"}},
        {"do_center_crop": False},
        {"do_pad": True, "pad_size": LARGER},
        {"image_processor_type": "SamImageProcessor", "size": {"longest_edge": 32}, "do_center_crop": False},
        {"image_processor_type": "LlavaNextImageProcessor", "image_grid_pinpoints": [[64, 64]]},
    ],
)
def test_a_processor_that_cannot_be_used_is_refused_for_a_classifier(change, tmp_path):
    edit(saved(tmp_path, vit(), "Bit") / "preprocessor_config.json", **change)
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ModelError, match="tensors from its own processor"):
        load_model(f"hf:{tmp_path}")
    edit(tmp_path / "config.json", architectures=["ViTModel"])
    backbone = read_weights_metadata(tmp_path)
    assert "centre-cropped" in backbone.notes[0] and backbone.preprocessing.processor is None
    assert not (tmp_path / "ran").exists()


def test_a_config_cannot_name_a_kernel(tmp_path):
    edit(saved(tmp_path, vit()) / "config.json", attn_implementation="someone/kernel")
    with pytest.raises(ModelError, match="never run"):
        load_model(f"hf:{tmp_path}")


def test_weights_without_the_hub_extra(tmp_path, monkeypatch):
    saved(tmp_path / "theirs", vit(), "ConvNext")
    saved(tmp_path / "squashes", vit())
    timm_folder(tmp_path / "timm", crop_pct=0.9)
    for name in ("timm", "transformers"):
        monkeypatch.setitem(sys.modules, name, None)
    for folder, crop, notes in (("theirs", 0.875, 1), ("timm", 0.9, 0)):
        card = read_weights_metadata(tmp_path / folder)
        assert (card.preprocessing.crop, len(card.notes)) == (crop, notes)
        assert prepare(as_batch(noise()), card.preprocessing).shape == (1, 3, 32, 32)
    with pytest.raises(ModelError, match="pip install transformers"):
        read_weights_metadata(tmp_path / "squashes")


def test_a_revision_chooses_weights_config_and_processor(snapshot):
    saved(snapshot("me/vit"), vit())
    saved(snapshot("me/vit", "1"), old := vit(id2label=dict(enumerate("xyz"))), "Bit", max_shard_size="20KB")
    for weights in (None, "hf:me/vit"):
        loaded = load_model("hf:me/vit", weights=weights, options={"revision": 1})
        assert_same(loaded.model, old)
        assert loaded.classes == ("x", "y", "z") and loaded.notes == ()
        assert loaded.preprocessing.processor["image_processor_type"] == "BitImageProcessor"
    with pytest.raises(ModelError, match="revision v9"):
        load_model("hf:me/vit", options={"revision": "v9"})
    assert "revision" in load_model(f"hf:{snapshot('me/vit')}", options={"revision": "1"}).notes[0]


@pytest.mark.parametrize("spec", [f"timm:{TAG}", f"hf:timm/{TAG}"])
def test_a_revision_of_a_timm_model(spec, snapshot):
    timm_folder(snapshot(f"timm/{TAG}"), 1000)
    old = timm_folder(snapshot(f"timm/{TAG}", "v1"), 4, crop_pct=0.5)
    loaded = load_model(spec, options={"revision": "v1"})
    assert_same(loaded.model, old)
    assert loaded.preprocessing.crop == 0.5 and loaded.factory().num_classes == 4


def test_timm_offline_with_only_the_file_that_it_caches(snapshot):
    timm_folder(folder := snapshot(f"timm/{TAG}"), 1000)
    (folder / "config.json").unlink()
    for options in ({}, {"in_chans": 1}):
        theirs = timm.create_model(TAG, pretrained=True, **options)
        loaded = load_model(f"timm:{TAG}", options=options, input_shape=(1, 8, 8), num_classes=7)
        assert_same(loaded.model, theirs)
        assert loaded.preprocessing.crop == theirs.pretrained_cfg["crop_pct"] and loaded.notes == ()
        assert loaded.model(prepare(as_batch(noise()), loaded.preprocessing)).shape == (1, 1000)


def test_random_weights_get_a_note_or_a_refusal(tmp_path, monkeypatch):
    def without(folder, word):
        state = load_file(folder / "model.safetensors")
        kept = {name: value for name, value in state.items() if word not in name}
        save_file(kept | {"spare": torch.ones(1)}, folder / "model.safetensors")
        return f"hf:{folder}"

    missing, unused = load_model(without(saved(tmp_path / "vit", vit()), "classifier")).notes
    assert "classifier" in missing and "random" in missing and "spare" in unused
    with pytest.raises(ModelError, match="None of the weights"):
        load_model(without(tmp_path / "vit", "."))

    timm_folder(tmp_path / "timm", label_names=list("abc"))
    loaded = load_model(f"hf:{tmp_path / 'timm'}", options={"num_classes": 5})
    assert "random" in loaded.notes[0] and loaded.classes is None and loaded.model.fc.out_features == 5
    with pytest.raises(ModelError, match=r"fc\.weight"):
        load_model(without(tmp_path / "timm", "fc."))

    unpublished = replace(timm.models.get_pretrained_cfg(TAG), hf_hub_id=None)
    monkeypatch.setattr("timm.models.get_pretrained_cfg", lambda name: unpublished)
    assert "random" in load_model(f"timm:{TAG}").notes[0]
    assert load_model(f"timm:{TAG}", options={"pretrained": False}).notes == ()


def test_a_transformers_checkpoint_as_weights(tmp_path):
    spec, tuned = f"hf:{saved(tmp_path / 'base', vit())}", vit()
    tuned.save_pretrained(tmp_path / "whole")
    tuned.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    for weights in ("whole", "whole/model.safetensors", "shards", "shards/model.safetensors.index.json"):
        loaded = load_model(spec, weights=tmp_path / weights)
        assert_same(loaded.model, tuned)
        assert loaded.preprocessing == load_model(spec).preprocessing and "base is used" in loaded.notes[0]

    (wider := vit(num_labels=5)).save_pretrained(tmp_path / "wider")
    assert_same(load_model(spec, weights=tmp_path / "wider", num_classes=5).model, wider)
    tuned.vit.save_pretrained(tmp_path / "headless")
    next((tmp_path / "shards").glob("*00001-of*")).unlink()
    shutil.copytree(tmp_path / "shards", tmp_path / "astray")
    edit(tmp_path / "astray/model.safetensors.index.json", weight_map={"a": "../whole/model.safetensors"})
    refusals = {"wider": "Wrong shape", "headless": "Missing", "shards": "00001-of", "astray": "beside it"}
    for weights, message in refusals.items():
        with pytest.raises(ModelError, match=message):
            load_model(spec, weights=tmp_path / weights)


def test_an_encoder_takes_its_part_of_a_checkpoint(tmp_path):
    config = transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    (tuned := transformers.T5ForConditionalGeneration(config)).save_pretrained(tmp_path / "tuned")
    torch.save(tuned.encoder.state_dict(), tmp_path / "encoder.pt")
    for weights in ("tuned", "encoder.pt"):
        assert_same(load_model(f"hf:{tmp_path / 'base'}", weights=tmp_path / weights).model, tuned.encoder)


def test_fine_tuning_keeps_the_scale_of_16_bit_images(tmp_path):
    timm_folder(tmp_path / "model")
    for folder, top in (("set/a", 500), ("set/b", 4095), ("later/a", 9000), ("later/b", 9)):
        (tmp_path / folder).mkdir(parents=True)
        for name in ("1.png", "2.png"):
            Image.fromarray(np.linspace(0, top, 64, dtype=np.uint16).reshape(8, 8)).save(
                tmp_path / folder / name
            )
    skipscope.train(f"hf:{tmp_path / 'model'}", tmp_path / "set", out=tmp_path / "run", epochs=1)
    assert load_model(tmp_path / "run").preprocessing.pixel_range == (0, 4095)
    assert any("clipped" in note for note in skipscope.evaluate(tmp_path / "run", tmp_path / "later").notes)


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (["cat", "dog", "eel"], ("cat", "dog", "eel")),
        ({2: "eel", 0: "cat", 1: "dog"}, ("cat", "dog", "eel")),
        ({0: "cat", 2: "eel"}, ("cat", "1", "eel")),
        (["cat", "dog"], None),
    ],
)
def test_timm_names_its_classes_by_a_list_or_by_indices(tmp_path, names, classes):
    model = timm.create_model("test_resnet", num_classes=3)
    timm.models.save_for_hf(model, tmp_path, {"label_names": names})
    assert read_weights_metadata(tmp_path).classes == classes

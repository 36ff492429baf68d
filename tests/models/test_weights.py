import copy
import os
import zipfile

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from skipscope import ModelError, create_model
from skipscope.models.weights import assign, read_weights


def load_weights(model, path):
    assign(model, read_weights(path), path)


def small(seed=0, **options):
    return create_model("cifar-resnet8", seed=seed, **options)


def same(first, second):
    return all(
        torch.equal(a, b)
        for a, b in zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    )


def refused(path, message):
    model = small()
    before = copy.deepcopy(model)
    with pytest.raises(ModelError, match=message):
        load_weights(model, path)
    assert same(model, before)


SAVES = {
    "safetensors": save_file,
    "torch": torch.save,
    "old format": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "no batch counts": lambda state, path: torch.save(
        {k: v for k, v in state.items() if "tracked" not in k}, path
    ),
    "with an optimiser": lambda state, path: torch.save({"epoch": 3, "optimizer": {}, "model": state}, path),
    "wrapped": lambda state, path: torch.save({f"module._orig_mod.{k}": v for k, v in state.items()}, path),
}


@pytest.mark.parametrize("form", SAVES)
def test_checkpoints_load_as_people_save_them(form, tmp_path):
    source, target = small(1), small(2)
    SAVES[form](source.state_dict(), tmp_path / "weights")
    load_weights(target, tmp_path / "weights")
    assert same(source, target)


def test_tied_weights_are_stored_once(tmp_path):
    def tied():
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
        model[1].weight = model[0].weight
        return model

    source, target = tied(), tied()
    save_model(source, tmp_path / "w.safetensors")
    load_weights(target, tmp_path / "w.safetensors")
    assert same(source, target)


def test_a_hostile_pickle_is_never_run(tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"conv1.weight": Hostile()}, tmp_path / "w.pt")
    refused(tmp_path / "w.pt", "asks to run .*mkdir")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("save", [save_file, torch.save])
@pytest.mark.parametrize("kept", [0, 5, 200, -100])
def test_a_file_cut_short(save, kept, tmp_path):
    save(small(1).state_dict(), path := tmp_path / "weights")
    path.write_bytes(path.read_bytes()[:kept])
    refused(path, "damaged")


def test_a_flipped_bit(tmp_path):
    torch.save(small(1).state_dict(), path := tmp_path / "w.pt")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    refused(path, "checksum")


def test_an_archive_that_unpacks_without_end(tmp_path):
    with zipfile.ZipFile(tmp_path / "w.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("w/data/0", b"0")
        archive.infolist()[0].file_size = 2**31
    refused(tmp_path / "w.pt", "unpacks to far more")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fc.weight": torch.zeros(3, 64)}, r"fc.weight is \(3, 64\) there and \(10, 64\) in the model"),
        ({"fc.weight": None}, "Missing: fc.weight"),
        ({"extra": torch.zeros(1)}, "Not in the model: extra"),
        ({"fc.bias": torch.full((10,), torch.nan)}, "fc.bias .* NaN"),
        ({"fc.bias": torch.empty(10, device="meta")}, "not a plain tensor"),
    ],
)
def test_weights_that_do_not_fit(change, message, tmp_path):
    state = {**small(1).state_dict(), **change}
    torch.save({name: value for name, value in state.items() if value is not None}, tmp_path / "w.pt")
    refused(tmp_path / "w.pt", message)


def test_files_that_hold_no_weights(tmp_path):
    refused(tmp_path / "absent.pt", "no file")
    refused(tmp_path, "no model.safetensors")
    torch.save([1, 2], tmp_path / "list.pt")
    refused(tmp_path / "list.pt", "no named tensors")
    torch.save(nn.Linear(2, 2), tmp_path / "whole.pt")
    refused(tmp_path / "whole.pt", r"state_dict\(\)")


def test_the_old_format_keeps_views_and_types_and_runs_nothing(tmp_path):
    def saved(content):
        torch.save(content, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
        return tmp_path / "old.pth"

    whole = torch.randn(4, 6)
    state = {"part": whole[1:, ::2], "turned": whole.T, "half": whole.bfloat16(), "count": torch.tensor(7)}
    state |= {"empty": torch.zeros(0, 3), "parameter": nn.Parameter(whole.double())}
    torch.testing.assert_close(read_weights(saved({"epoch": 3, "model": state})), state, rtol=0, atol=0)

    refused(saved({"call": os.getcwd}), "asks to run .*getcwd")
    whole_file = saved(small().state_dict()).read_bytes()
    for length in (len(whole_file) // 2, len(whole_file) - 1):
        (tmp_path / "old.pth").write_bytes(whole_file[:length])
        refused(tmp_path / "old.pth", "cut short")

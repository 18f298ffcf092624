import argparse
import collections
import datetime
import pathlib
import pickle
import typing
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from robaudit.errors import InputError
from robaudit.models import InMemory
from robaudit.models.checkpoints import list_checkpoints, read_checkpoint

OLD_FORMAT = {"_use_new_zipfile_serialization": False}


def build(seed=0):
    torch.manual_seed(seed)
    layers = {"body": nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5)), "head": nn.Linear(5, 3)}
    return nn.Sequential(collections.OrderedDict(layers))


RAW, EMA = build(1).state_dict(), build(2).state_dict()


def prefixed(prefix, state=RAW):
    return {prefix + name: value for name, value in state.items()}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "last.pt"


@pytest.fixture
def load(file):
    def load(contents=None, key=None, net=None, **options):
        if contents is not None:
            torch.save(contents, file, **options)
        return InMemory(net=net or build(), weights_key=key).load(file).net.state_dict()

    return load


def same(one, other):
    return all(torch.equal(a, b) for a, b in zip(one.values(), other.values(), strict=True))


@pytest.mark.parametrize(
    "contents",
    [
        RAW,
        nn.DataParallel(build(1)).state_dict(),
        prefixed("module._orig_mod."),
        {name.replace("body.", "body._orig_mod.module."): value for name, value in RAW.items()},
        {"state_dict": prefixed("model."), "best": torch.tensor(0.9)},
        {"state_dict": {**prefixed("net."), "criterion.weight": torch.ones(3)}},
        {"model": RAW, "optimizer": {"state": {0: {"exp_avg": torch.ones(5, 4)}}}},
        {"run": {"anything": prefixed("module.")}},
        [RAW, 12],
        {name: value for name, value in RAW.items() if "num_batches" not in name},
    ],
)
def test_layouts(load, contents):
    assert same(load(contents), RAW)


def test_the_model_may_be_the_wrapped_one(load):
    assert same(load(RAW, net=nn.ModuleDict({"model": build()})), RAW)


def test_layers_that_are_really_called_model_or_module(load):
    net, trained = (nn.ModuleDict({"model": build(n), "module": build(n + 1)}) for n in (1, 3))
    assert same(load(prefixed("module.", trained.state_dict()), net=net), trained.state_dict())


def test_saved_on_a_gpu(load, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    assert same(load(RAW), RAW)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_training_checkpoint_with_harmless_objects(load, zipped):
    extras = {
        "args": argparse.Namespace(
            lr=0.1, out=pathlib.Path("runs"), data=pathlib.PureWindowsPath("C:/d")
        ),
        "best": [np.float64(0.9), np.int32(3), np.arange(4), np.random.get_state()],
        "history": collections.defaultdict(list, loss=[1.0]),
        "made": (datetime.datetime.now(datetime.UTC), torch.__version__, range(3)),
        "kinds": [tuple[int, ...], typing.Tuple[int, ...], datetime.time(9)],  # noqa: UP006
    }
    assert same(load({"model": RAW, **extras}, _use_new_zipfile_serialization=zipped), RAW)


def test_the_old_format_keeps_types_and_shared_storages(tmp_path):
    whole = torch.arange(300.0)
    tensors = {f"part{at}": whole[at::7] + at for at in range(200)}
    tensors |= {
        "half": whole.half(),
        "flags": whole > 9,
        "none": whole[:0].long(),
        "view": whole[5:],
    }
    torch.save(tensors | {"whole": whole}, tmp_path / "old.th", **OLD_FORMAT)
    torch.testing.assert_close(read_checkpoint(tmp_path / "old.th"), tensors | {"whole": whole})


def test_numbers_and_texts_as_python_2_pickled_them(tmp_path):
    extras = {"id": 2**40, "short": "é", "long": "x" * 300}
    torch.save(extras | RAW, file := tmp_path / "old.th", **OLD_FORMAT)
    content = file.read_bytes()
    for today, then in (
        (b"\x8a\x06\0\0\0\0\0\x01", b"I1099511627776\n"),
        (b"X\x02\0\0\0\xc3\xa9", b"U\x01\xe9"),
        (b"X\x2c\x01\0\0", b"T\x2c\x01\0\0"),
    ):
        assert content.count(today) == 1
        content = content.replace(today, then)
    file.write_bytes(content)
    found = read_checkpoint(file)
    assert {key: found.pop(key) for key in extras} == extras
    torch.testing.assert_close(found, RAW)


@pytest.mark.parametrize("options", [{}, OLD_FORMAT])
def test_another_pickle_protocol_is_named(load, options):
    with pytest.raises(InputError, match="another protocol"):
        load(RAW, pickle_protocol=4, **options)


@pytest.mark.parametrize("kept", [0.02, 0.2, 0.9999])
def test_a_cut_off_file_in_the_old_format(tmp_path, kept):
    torch.save(RAW, file := tmp_path / "old.th", **OLD_FORMAT)
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(InputError, match="cut off"):
        read_checkpoint(file)


def test_a_plain_pickle_is_not_loaded(file):
    file.write_bytes(pickle.dumps(RAW))
    with pytest.raises(InputError, match=r"plain pickle.*torch\.save"):
        read_checkpoint(file)


@pytest.mark.parametrize("options", [{}, OLD_FORMAT])
def test_any_other_object_is_named_and_not_run(load, tmp_path, options):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(InputError, match=r"last\.pt holds a pickled \S*open"):
        load({"model": RAW, "marker": Marker()}, **options)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InputError, match=r"Sequential.*state_dict"):
        load(build(), **options)


@pytest.mark.parametrize(
    ("contents", "raw", "ema"),
    [
        ({"state_dict": RAW, "state_dict_ema": EMA}, "state_dict", "state_dict_ema"),
        (
            {
                "model": RAW,
                "model_ema": {"n_averaged": torch.tensor(4), **prefixed("module.", EMA)},
            },
            "model",
            "model_ema",
        ),
        (
            {"state_dict": prefixed("model.") | prefixed("ema.module.", EMA)},
            "state_dict.model",
            "state_dict.ema",
        ),
        (RAW | prefixed("ema.", EMA), ".", "ema"),
        ({**RAW, "ema": EMA}, ".", "ema"),
    ],
)
def test_raw_and_ema_weights_need_a_key(load, contents, raw, ema):
    with pytest.raises(InputError, match=f"weights_key to one of: {raw}, {ema}$"):
        load(contents)
    assert same(load(key=raw), RAW)
    assert same(load(key=ema), EMA)
    with pytest.raises(InputError, match="no weights under swa"):
        load(key="swa")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({k: v for k, v in RAW.items() if k != "head.bias"}, "lacks the model's head.bias"),
        ({k: v for k, v in RAW.items() if "running" not in k}, "running_mean"),
        ({**RAW, "extra.weight": torch.ones(1)}, "has extra.weight"),
        ({"other": torch.ones(1)}, "lacks .* and has other"),
        ({**RAW, "head.bias": torch.ones(1)}, "size mismatch for head.bias"),
        ({"epoch": 3}, "no checkpoint"),
    ],
)
def test_loading_is_strict(load, contents, message):
    with pytest.raises(InputError, match=message):
        load(contents)


def test_a_wrappers_own_tensors_are_dropped_only_on_request(load):
    contents = {"state_dict": {**prefixed("model."), "mean": torch.ones(3)}}
    with pytest.raises(InputError, match=r"state_dict\.mean.*weights_key: state_dict\.model "):
        load(contents)
    assert same(load(key="state_dict.model"), RAW)


def test_tied_weights_in_safetensors(load, file):
    def tied():
        net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        net[1].weight = net[0].weight
        return net

    safetensors.torch.save_model(trained := tied(), file)
    assert same(load(net=tied()), trained.state_dict())
    with pytest.raises(InputError, match="ties"):
        load(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).state_dict(), net=tied())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_files_load_into_float32(load, dtype):
    loaded = load(build(1).to(dtype).state_dict())
    assert loaded["head.weight"].dtype == torch.float32
    assert torch.equal(loaded["head.weight"], RAW["head.weight"].to(dtype).float())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "HTML"),
        (b"", "empty"),
        (b"loss,accuracy\n", "no such file"),
        (safetensors.torch.save(RAW)[:-9], "cut off"),
    ],
)
def test_files_that_are_no_checkpoint(load, file, content, cause):
    file.write_bytes(content)
    with pytest.raises(InputError, match=rf"last\.pt is no checkpoint.*{cause}"):
        load()


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.99])
def test_a_cut_off_file(load, file, zipped, share):
    torch.save(RAW, file, _use_new_zipfile_serialization=zipped)
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * share)])
    with pytest.raises(InputError, match="no checkpoint"):
        load()


@pytest.mark.parametrize("member", ["constants.pkl", "archive_format"])
def test_an_exported_file_is_not_loaded_as_weights(load, file, member):
    torch.save(RAW, file)
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(f"last/{member}", "")
    with pytest.raises(InputError, match=r"model\.exported"):
        load()


def test_folders_and_globs_in_natural_order(tmp_path):
    folder = tmp_path / "run [1]"
    (folder / "logs.pt").mkdir(parents=True)
    wanted = ["best.pth.tar", "epoch-2.pt", "Epoch-9.CKPT", "epoch-10.pt"]
    for name in [*wanted, "._epoch-2.pt", "model.pt2", "notes.txt", "optimizer.pt", "a.weights"]:
        (folder / name).touch()

    def names(path):
        return [file.name for file in list_checkpoints(path)]

    assert names(folder) == names(folder / "*") == wanted
    assert names(folder / "*.pt") == names(tmp_path / "**/*.pt") == ["epoch-2.pt", "epoch-10.pt"]
    assert names(folder / "*.weights") == ["a.weights"]
    for path, message in [
        (folder / "logs.pt", "glob"),
        (folder / "*.th", "no checkpoint"),
        (folder / "x.pt", "not exist"),
    ]:
        with pytest.raises(InputError, match=message):
            names(path)

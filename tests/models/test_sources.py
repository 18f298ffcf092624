import copy
import pickle
import random
import sys

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from pydantic import TypeAdapter, ValidationError
from torch import nn
from torch.jit._script import script
from torch.jit._trace import trace
from torch.nn.utils import prune

from robaudit.classifier import Classifier
from robaudit.errors import InputError
from robaudit.models import InMemory, Model
from robaudit.models.copying import copied
from robaudit.steps import prepare

MODEL = TypeAdapter(Model)
PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(250, 301, 3), dtype="u1"))
FACTORIES = """
import random, numpy, torch

def drawn(classes=2):
    net = torch.nn.Linear(3, classes)
    net.bias.data += random.random() + numpy.random.rand()
    return torch.nn.DataParallel(net)

def nothing(): ...
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "nets.py").write_text(FACTORIES)

    def load(**fields):
        source = MODEL.validate_python(fields, context={"folder": tmp_path})
        assert (
            MODEL.validate_python(MODEL.dump_python(source), context={"folder": tmp_path}) == source
        )
        return pickle.loads(pickle.dumps(source)).load(*source.checkpoints())

    return load


def published_scores(model, top=1):
    before, after = model.published()
    x = torchvision.transforms.ToTensor()(prepare(before, PHOTO))[None] * top
    return Classifier(model.net, after, (), "logits", (0, top))(x)


def test_a_factory_builds_the_same_model_and_leaves_random_state_alone(load):
    def seed_and_draw(seed, between):
        for generator in (random.seed, np.random.seed, torch.manual_seed):
            generator(seed)
        return between(), (random.random(), np.random.rand(), torch.rand(()))

    def bias():
        return load(factory="nets.py:drawn", args={"classes": 4}).net.bias.tolist()

    first, draws = seed_and_draw(1, bias)
    assert len(first) == 4 and first == seed_and_draw(2, bias)[0]
    assert draws == seed_and_draw(1, list)[1]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"factory": "nets.py:nothing"}, "returned NoneType"),
        ({"factory": "nets.py:drawn", "args": {"width": 1}}, r"width.*model\.args"),
        ({"factory": "nets.py:drawn", "weights_key": "ema"}, r"model\.weights too"),
        ({"torchvision": "resnet19"}, "did you mean resnet18"),
        ({"torchvision": "resnet18.V9"}, "IMAGENET1K_V1"),
        ({"torchvision": "resnet18", "args": {"weights": None}}, "cannot choose weights"),
        ({"exported": "nets.py"}, "nets.py"),
        ({"exported": "absent.pt2"}, "cannot be read"),
    ],
)
def test_bad_models(load, fields, message):
    with pytest.raises(InputError, match=message):
        load(**fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"weights": "a.pt"}, "exactly one"),
        ({"timm": "a", "torchvision": "b"}, "exactly one"),
        ({"factroy": "a.py:b"}, "did you mean factory"),
        ({"transformers": "./absent"}, "config.json"),
    ],
)
def test_bad_sections(load, fields, message):
    with pytest.raises(ValidationError, match=message):
        load(**fields)


def test_a_factory_publishes_nothing(load):
    with pytest.raises(InputError, match="pretrained needs"):
        load(factory="nets.py:drawn").published()


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_a_missing_library_gets_its_install_command(load, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(InputError, match=f"pip install {library}"):
        load(**{library: "some/model"})


def test_a_module_in_memory_is_copied():
    net = nn.Sequential(prune.l1_unstructured(nn.Conv2d(1, 2, 1), "weight", 1), nn.Flatten())
    x = torch.ones(1, 1, 1, 1)
    with copied(net) as twin:
        source = InMemory(net=twin)
        model = source.load(*source.checkpoints())
        outputs = Classifier(model.net, (), (), "logits", (0, 1))(x)
    assert torch.equal(outputs, net(x))
    assert net.training and net[0].bias.requires_grad and model.channels == 1
    assert MODEL.dump_python(source, mode="json")["net"] == "Sequential"


def test_torchvision_with_a_checkpoint(load, tmp_path):
    net = torchvision.models.squeezenet1_1(num_classes=3).eval()
    torch.save({"model": net.state_dict()}, tmp_path / "model_9.pth")
    model = load(torchvision="SqueezeNet1_1", args={"num_classes": 3}, weights="model_9.pth")
    theirs = net(torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()(PHOTO)[None])
    assert torch.allclose(published_scores(model, top=255), theirs, atol=1e-5)
    assert (model.channels, model.class_names) == (3, None)


def test_torchvision_without_a_checkpoint_takes_the_published_weights(load, monkeypatch):
    state = torchvision.models.squeezenet1_1().state_dict()
    monkeypatch.setattr(torchvision.models._api, "load_state_dict_from_url", lambda *a, **k: state)
    model = load(torchvision="squeezenet1_1")
    assert torch.equal(model.net.features[0].weight, state["features.0.weight"])
    assert model.class_names[0] == "tench"
    with pytest.raises(InputError, match="num_classes"):
        load(torchvision="squeezenet1_1", args={"num_classes": 3})


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_timm_from_a_folder(load, tmp_path, crop_mode):
    timm = pytest.importorskip("timm")
    net = timm.create_model("test_resnet", pretrained_cfg_overlay={"crop_mode": crop_mode}).eval()
    nn.init.normal_(net.fc.weight)
    timm.models._hub.save_for_hf(net, tmp_path / "saved", safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    model = load(timm="saved")
    assert torch.allclose(published_scores(model), net(transform(PHOTO)[None]), atol=1e-5)
    assert model.class_names[1].startswith("goldfish")
    for args in ({"num_classes": 3}, {"pretrained": False}):
        with pytest.raises(InputError, match=r"model\.weights"):
            load(timm="saved", args=args)


def test_timm_with_its_own_trainers_checkpoint(load, tmp_path):
    timm = pytest.importorskip("timm")
    from timm.utils import CheckpointSaver, ModelEmaV3

    net = timm.create_model("test_resnet", num_classes=3)
    ema = ModelEmaV3(net)
    nn.init.ones_(ema.module.fc.bias)
    optimizer = torch.optim.SGD(net.parameters())
    saver = CheckpointSaver(net, optimizer, model_ema=ema, checkpoint_dir=str(tmp_path))
    saver.save_checkpoint(0, metric=np.float64(0.5))
    fields = {"timm": "timm/test_resnet", "args": {"num_classes": 3}, "weights": "last.pth.tar"}
    with pytest.raises(InputError, match="state_dict, state_dict_ema"):
        load(**fields)
    assert load(**fields, weights_key="state_dict_ema").net.fc.bias.tolist() == [1, 1, 1]


@pytest.fixture
def vit(tmp_path):
    library = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
    config = library.ViTConfig(**sizes, intermediate_size=8, id2label={0: "cat", 1: "dog"})
    net = library.ViTForImageClassification(config).eval()
    net.save_pretrained(tmp_path / "vit")
    return net


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 32, "width": 32}}),
        ("ConvNext", {"size": {"shortest_edge": 32}}),
        ("MobileViT", {"size": {"shortest_edge": 39}, "crop_size": {"height": 32, "width": 32}}),
    ],
)
@pytest.mark.parametrize("weights", [{}, {"weights": "vit"}])
def test_transformers_from_a_folder(load, tmp_path, vit, kind, settings, weights):
    processor = getattr(sys.modules["transformers"], f"{kind}ImageProcessor")(**settings)
    processor.save_pretrained(tmp_path / "vit")
    model = load(transformers="vit", **weights)
    theirs = vit(**processor(PHOTO, return_tensors="pt")).logits
    assert torch.allclose(published_scores(model), theirs, atol=2e-3)
    assert (model.channels, model.class_names) == (3, ["cat", "dog"])


def test_a_processor_that_cannot_be_reproduced_is_refused(load, tmp_path, vit):
    sys.modules["transformers"].LevitImageProcessor().save_pretrained(tmp_path / "vit")
    with pytest.raises(InputError, match="cannot reproduce Levit"):
        load(transformers="vit").published()


def test_transformers_never_runs_a_random_head(load, tmp_path, vit):
    vit.vit.save_pretrained(tmp_path / "backbone")
    for fields in (
        {"transformers": "backbone"},
        {"transformers": "vit", "args": {"num_labels": 5}},
        {"transformers": "vit", "weights": "backbone"},
    ):
        with pytest.raises(InputError, match=r"classifier\.|lacks"):
            load(**fields)


def small_net():
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout(), nn.Flatten(), nn.Linear(8, 3)
    return nn.Sequential(*layers)


def exporter(**options):
    def export(net, x, file):
        torch.export.save(torch.export.export(net, (x,), **options), file)

    return export


EXPORTERS = {
    "fixed": exporter(),
    "bounded": exporter(dynamic_shapes=({0: torch.export.Dim("rows", min=3, max=6)},)),
    "dynamic": exporter(dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)),
    "by keyword": lambda net, x, file: torch.export.save(
        torch.export.export(net, (), {"input": x}), file
    ),
    "traced": lambda net, x, file: trace(net, x, check_trace=False).save(file),
    "scripted": lambda net, x, file: script(net).save(file),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", EXPORTERS)
def test_exported_models_take_any_batch(load, tmp_path, kind):
    net, x = small_net().eval(), torch.rand(9, 1, 4, 4, requires_grad=True)
    EXPORTERS[kind](net, x.detach()[:4], tmp_path / "net.pt2")
    model = load(exported="net.pt2")
    classifier = copy.deepcopy(Classifier(model.net, (), (), "logits", (0, 1)))
    for rows in (1, 4, 9):
        ours, theirs = classifier(x[:rows]), net(x[:rows])
        gradients = [torch.autograd.grad(y.sum(), x)[0] for y in (ours, theirs)]
        assert torch.allclose(ours, theirs, atol=1e-6) and torch.allclose(*gradients, atol=1e-6)
    assert model.channels == 1
    with pytest.raises(InputError, match=r"shape \[2, 1, 5, 5\]"):
        classifier(torch.rand(2, 1, 5, 5))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("kind", ["fixed", "traced"])
def test_a_graph_made_in_train_mode_is_refused(load, tmp_path, kind):
    EXPORTERS[kind](small_net(), torch.rand(4, 1, 4, 4), tmp_path / "net.pt2")
    with pytest.raises(InputError, match=r"model\.eval\(\)"):
        load(exported="net.pt2")


class Frozen(nn.Sequential):
    def forward(self, x):
        with torch.no_grad():
            return super().forward(x)


def test_train_mode_is_refused_inside_a_block_without_gradients(load, tmp_path):
    EXPORTERS["fixed"](Frozen(*small_net()), torch.rand(4, 1, 4, 4), tmp_path / "net.pt2")
    with pytest.raises(InputError, match=r"model\.eval\(\)"):
        load(exported="net.pt2")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_script_saved_in_train_mode_runs_in_eval_mode(load, tmp_path):
    net, x = small_net(), torch.rand(4, 1, 4, 4)
    script(net).save(tmp_path / "net.pt")
    classifier = Classifier(load(exported="net.pt").net, (), (), "logits", (0, 1))
    assert torch.allclose(classifier(x), net.eval()(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(("fixed", "most"), [(True, 4), (False, 2**31)])
def test_a_trace_is_rebatched_only_if_its_batch_size_is_built_in(load, tmp_path, fixed, most):
    class Flat(nn.Module):
        def forward(self, x):
            return x.view(4 if fixed else x.size(0), -1)

    trace(Flat(), torch.rand(4, 2, 2)).save(tmp_path / "net.pt")
    net, x = load(exported="net.pt").net, torch.rand(6, 2, 2)
    assert torch.equal(net(x), x.flatten(1)) and net.most == most


@pytest.mark.parametrize("name", ["googlenet", "inception_v3"])
def test_an_input_transform_that_no_checkpoint_shows_is_asked_for(load, tmp_path, name):
    torch.save({"fc.bias": torch.zeros(1)}, tmp_path / "tuned.pth")
    with pytest.raises(InputError, match="transform_input: true"):
        load(torchvision=name, weights="tuned.pth")

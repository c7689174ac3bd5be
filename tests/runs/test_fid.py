"""FID and LPIPS. The tests of their values need the extra `fid`, and use random networks."""

import fractions
import hashlib
import json
import os
import pickle
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import normalize

from adapterbook.errors import InputError
from adapterbook.notebooks.coto import fid
from adapterbook.notebooks.coto.likeness import frechet
from adapterbook.runs import Lab, cells
from adapterbook.runs.files import file_hash
from adapterbook.runs.training import train
from adapterbook.runs.training.bench import Trained
from toy_book import CHECKOUT
from training_specs import make


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    return tmp_path / "hub" / "checkpoints"


def page(word):
    """Return the one code cell of the page that holds a word."""
    notebook = json.loads((CHECKOUT / "notebooks/coto/generation.ipynb").read_bytes())
    code = ("".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code")
    (found,) = (text for text in code if word in text)
    return found


def test_a_file_is_downloaded_once_and_must_have_its_hash(cache, tmp_path):
    source, right = tmp_path / "net.pth", hashlib.sha256(b"weights").hexdigest()
    with pytest.raises(InputError, match=r"save it as .*checkpoints.net\.pth"):
        fid.fetched(source.as_uri())
    source.write_bytes(b"weights")
    assert fid.checked(fid.fetched(source.as_uri()), right) == cache / "net.pth"
    (cache / "net.pth").write_bytes(b"weigh")
    with pytest.raises(InputError, match=right):
        fid.checked(fid.fetched(source.as_uri()), right)


def test_a_library_cannot_ask_for_a_full_unpickling(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save(fractions.Fraction(1, 2), path := tmp_path / "object.pth")
    before = dict(os.environ)
    with fid.weights_only(), pytest.raises(pickle.UnpicklingError):
        torch.load(path, weights_only=False)
    assert os.environ == before


def test_only_the_paper_scale_needs_the_extra_and_it_says_so_before_training(tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTERBOOK_ROOT", str(CHECKOUT))
    monkeypatch.setitem(sys.modules, "torch_fidelity.feature_extractor_inceptionv3", None)
    given = dict.fromkeys(["style", "samples", "sampler_steps"]) | {"results_dir": tmp_path}
    monkeypatch.setattr("adapterbook.report.use_style", lambda: None)
    assert Lab("coto/generation", results_dir=tmp_path).extra["study"] == "generation"
    exec(page("Lab.of("), given | {"scale": "cpu"})
    with pytest.raises(InputError, match=r"adapterbook\[fid\]"):
        exec(page("Lab.of("), given | {"scale": "paper", "device": "cpu"})


def test_both_studies_draw_the_same_pictures(tmp_path, monkeypatch):
    class Counts:
        def __init__(self, device):
            self.fid = lambda made, real: (len(made), float(real.mean()))
            self.lpips = lambda made, real: len(real)

    monkeypatch.setattr(fid, "Measures", Counts)
    runs, options = [], {"r": 4, "target_modules": ["to_v", "time_emb_proj"]}
    for concept in ("object", "style"):
        data = {"name": f"generated/{concept}"}
        spec = make("ddpm", "lora", options, data=data, batch_size=2, lr=0.2, steps=2)
        train(spec, tmp_path / concept)
        runs.append(Trained(spec, tmp_path / concept))
    plain = cells.of_name("generation").run()
    exec(page("def fid_lpips"), vars(plain))
    found = plain.fid_lpips(*runs, samples=3, steps=2)
    wanted = plain.generation(*runs, samples=3, steps=2, network="tiny/dinov2")
    assert all(found[key] == wanted[key] for key in ("pictures", "prompt", "real"))
    assert found["perceptual"] == wanted["real"]
    (count, to_object), (_, to_style) = found["frechet"]
    assert count == 3
    assert to_object != to_style


@pytest.fixture
def networks(cache, monkeypatch):
    """Put a random Inception and a random AlexNet where the real ones go, and pin them."""
    library = pytest.importorskip("torch_fidelity.feature_extractor_inceptionv3")
    from torchvision.models import AlexNet_Weights, alexnet

    torch.manual_seed(0)
    with monkeypatch.context() as unloaded:
        unloaded.setattr(library, "load_state_dict_from_url", lambda *_, **__: {})
        unloaded.setattr(torch.nn.Module, "load_state_dict", lambda *_: None)
        inception = library.FeatureExtractorInceptionV3("random", ["2048"])
    for layer in inception.modules():
        if isinstance(layer, torch.nn.Conv2d):  # or else the signal dies on its way
            torch.nn.init.kaiming_normal_(layer.weight)
    made = {"inception": inception, "alexnet": alexnet()}
    urls = {"inception": library.URL_INCEPTION_V3, "alexnet": AlexNet_Weights.DEFAULT.url}
    cache.mkdir(parents=True)
    for name, url in urls.items():
        assert f"-{fid.SHA256[name][:8]}.pth" in url  # torch names a file after its hash
        torch.save(made[name].state_dict(), path := cache / Path(url).name)
        monkeypatch.setitem(fid.SHA256, name, file_hash(path))
    return made


def test_the_measures_are_their_formulas(networks, monkeypatch):
    from torchmetrics.functional.image import lpips

    monkeypatch.setattr(fid, "_BATCH", 2)
    pixels = torch.randint(256, (5, 3, 64, 64), dtype=torch.uint8)
    pixels[2:] //= 2
    made, real = (pixels / 127.5 - 1).split([2, 3])
    measures = fid.Measures()

    (features,) = networks["inception"](pixels)
    wanted = frechet(features[:2], features[2:])
    assert measures.fid(made, real) == pytest.approx(wanted, rel=1e-3)

    learnt = Path(lpips.__file__).with_name("lpips_models") / "alex.pth"
    weights = torch.load(learnt, map_location="cpu", weights_only=True).values()
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]

    @torch.no_grad()
    def distance(*pair):
        inputs, total = ((torch.stack(pair) + 1) / 2 - mean) / std, 0.0
        for depth, weight in zip((2, 5, 8, 10, 12), weights, strict=True):
            first, second = normalize(networks["alexnet"].features[:depth](inputs), dim=1)
            total += float((weight[0] * (first - second).square()).sum(dim=0).mean())
        return total

    for some in (real, real[:1]):  # the second owes nothing to the first
        pairs = [distance(first, second) for first in made for second in some]
        assert measures.lpips(made, some) == pytest.approx(sum(pairs) / len(pairs), rel=1e-3)


def test_every_file_is_checked_and_none_is_fully_unpickled(networks, cache, monkeypatch):
    for name in fid.SHA256:
        with monkeypatch.context() as changed:
            changed.setitem(fid.SHA256, name, "0")
            with pytest.raises(InputError, match="SHA-256 0,"):
                fid.Measures()
    (path,) = cache.glob("*inception*")
    torch.save(fractions.Fraction(1, 2), path)
    monkeypatch.setitem(fid.SHA256, "inception", file_hash(path))
    with pytest.raises(pickle.UnpicklingError):
        fid.Measures()

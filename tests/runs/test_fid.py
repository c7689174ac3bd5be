"""FID and LPIPS. The tests of their values need the extra `fid`, and use random networks."""

import json
import sys

import pytest
import torch
from safetensors.torch import save_model
from torch.nn.functional import normalize

from adapterbook.errors import InputError
from adapterbook.notebooks.coto import fid
from adapterbook.notebooks.coto.likeness import frechet
from adapterbook.runs import Lab, cells
from adapterbook.runs.training import train
from adapterbook.runs.training.bench import Trained
from toy_book import CHECKOUT
from training_specs import make


def page(word):
    """Return the one code cell of the page that holds a word."""
    notebook = json.loads((CHECKOUT / "notebooks/coto/generation.ipynb").read_bytes())
    code = ("".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code")
    (found,) = (text for text in code if word in text)
    return found


def test_only_the_paper_scale_needs_the_extra_and_it_says_so_before_training(tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTERBOOK_ROOT", str(CHECKOUT))
    monkeypatch.setitem(sys.modules, "torch_fidelity", None)
    given = dict.fromkeys(["style", "samples", "sampler_steps"]) | {"results_dir": tmp_path}
    monkeypatch.setattr("adapterbook.report.use_style", lambda: None)
    assert Lab("coto/generation", results_dir=tmp_path).extra["study"] == "generation"
    exec(page("Lab.of("), given | {"scale": "cpu"})
    with pytest.raises(InputError, match=r"adapterbook\[fid\]"):
        exec(page("Lab.of("), given | {"scale": "paper", "device": "cpu"})


def test_both_studies_draw_the_same_pictures(tmp_path, monkeypatch):
    class Counts:
        def __init__(self, folder, device):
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
    found = plain.fid_lpips(*runs, network="", samples=3, steps=2)
    wanted = plain.generation(*runs, samples=3, steps=2, network="tiny/dinov2")
    assert all(found[key] == wanted[key] for key in ("pictures", "prompt", "real"))
    assert found["perceptual"] == wanted["real"]
    (count, to_object), (_, to_style) = found["frechet"]
    assert count == 3
    assert to_object != to_style


@pytest.fixture
def networks(tmp_path, monkeypatch):
    """Save a random Inception and a random LPIPS as the manual says, and forbid all pickles."""
    library = pytest.importorskip("torch_fidelity.feature_extractor_inceptionv3")
    from torchmetrics.functional.image.lpips import _NoTrainLpips

    torch.manual_seed(0)
    with monkeypatch.context() as unloaded:
        unloaded.setattr(library, "load_state_dict_from_url", lambda *_, **__: {})
        unloaded.setattr(torch.nn.Module, "load_state_dict", lambda *_: None)
        inception = library.FeatureExtractorInceptionV3("random", ["2048"])
    for layer in inception.modules():
        if isinstance(layer, torch.nn.Conv2d):  # or else the signal dies on its way
            torch.nn.init.kaiming_normal_(layer.weight)
    made = {"inception": inception, "lpips": _NoTrainLpips(pretrained=False, pnet_rand=True)}
    for name, network in made.items():
        save_model(network, str(tmp_path / f"{name}.safetensors"))
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a pickle was opened"))
    return made


def test_the_measures_are_their_formulas(networks, tmp_path, monkeypatch):
    monkeypatch.setattr(fid, "_BATCH", 2)
    pixels = torch.randint(256, (5, 3, 64, 64), dtype=torch.uint8)
    pixels[2:] //= 2
    made, real = (pixels / 127.5 - 1).split([2, 3])
    measures = fid.Measures(str(tmp_path))

    (features,) = networks["inception"](pixels)
    wanted = frechet(features[:2], features[2:])
    assert measures.fid(made, real) == pytest.approx(wanted, rel=1e-3)

    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]

    def distance(*pair):
        depths, total = networks["lpips"].net(((torch.stack(pair) + 1) / 2 - mean) / std), 0.0
        for seen, learnt in zip(depths, networks["lpips"].lins, strict=True):
            (first, second), (weight,) = normalize(seen, dim=1), learnt.parameters()
            total += float((weight[0] * (first - second).square()).sum(dim=0).mean())
        return total

    pairs = [distance(first, second) for first in made for second in real]
    assert measures.lpips(made, real) == pytest.approx(sum(pairs) / len(pairs), rel=1e-3)


@pytest.mark.parametrize("name", ["inception", "lpips"])
def test_a_pickle_in_place_of_a_file_is_refused(name, networks, tmp_path):
    torch.save(networks[name].state_dict(), tmp_path / f"{name}.safetensors")
    with pytest.raises(InputError, match="missing or damaged"):
        fid.Measures(str(tmp_path))

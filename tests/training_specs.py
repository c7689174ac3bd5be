"""Small specs for the tests of the training path."""

from safetensors.torch import load_file

from adapterbook.runs.spec import Data, Method, Spec, Training

DATA = {"vit": "images", "dinov2": "images", "roberta": "texts"}


def make(model="vit", method="lora", options=None, *, data=None, split="validation", **fields):
    own = {name: fields.pop(name) for name in list(fields) if name in Spec.model_fields}
    name = f"generated/{DATA.get(model, 'sums')}"
    return Spec(
        model=f"tiny/{model}",
        data=Data(**{"name": name, "max_answer_length": 3, "max_eval": 32, **(data or {})}),
        method=Method(name=method, options=options or {}),
        training=Training(**{"steps": 4, "lr": 0.02, "batch_size": 8, **fields}),
        split=split,
        **own,
    )


def weights(workdir):
    (path,) = (workdir / "adapter").glob("*.safetensors")
    return load_file(path)


def result(outcome):
    """All of an outcome that does not depend on the clock."""
    return outcome.model_dump(exclude={"seconds", "train_seconds", "peak_memory_bytes"})

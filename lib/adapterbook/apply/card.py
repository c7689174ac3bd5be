"""What a trained folder says about itself: ``train.json``, and its model card."""

import json
from pathlib import Path
from typing import Self

from adapterbook.compare.plan import Request
from adapterbook.data.task import Kind
from adapterbook.errors import InputError
from adapterbook.formats import FORMAT, check_format
from adapterbook.runs import Spec
from adapterbook.runs.files import validated
from adapterbook.runs.registry import METHODS
from adapterbook.runs.spec import Frozen

FILE = "train.json"
_CARD = """\
---
{base}library_name: peft
tags: [adapterbook]
---

# {title} for {kind}

`adapterbook train` made this. It reads {reads}.

{account}

## Use

```bash
adapterbook predict THIS_FOLDER DATA --out answers.csv
```
{loading}
## Before you share it

This folder holds none of the rows that the model was trained or validated on.{sketch}
"""
_SKETCH = """
`sketch.safetensors` holds the mean and the spread of each
class's features, which `--from` needs. The mean of one or two rows is close to their embeddings."""
_OWN_TYPE = """, whose type must be registered. `import adapterbook` does that for the
book's methods. For any other, first run the code that registers it"""
_PEFT = """
It is a PEFT adapter{needs}:

```python
{imports}from peft import PeftConfig, PeftModel
from transformers import {auto}

{labels}name = PeftConfig.from_pretrained("THIS_FOLDER").base_model_name_or_path
base = {auto}.from_pretrained(
    name{arguments}
)
model = PeftModel.from_pretrained(base, "THIS_FOLDER").eval()
```

{inputs}
"""


class About(Frozen):
    """What ``train`` was asked for, and what it found."""

    format: int = FORMAT
    request: Request
    kind: Kind
    #: The data's columns, by role.
    columns: dict[str, str]
    #: ``validation``, its ``floor`` and ``constant``, and ``test`` if the data has such a split.
    #: After ``--from``, the earlier validation rows score ``earlier_before`` and ``earlier_now``.
    scores: dict[str, float]
    #: The same in sentences.
    account: tuple[str, ...]

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a folder's ``train.json``."""
        try:
            fields = json.loads((path := folder / FILE).read_bytes())
            check_format(fields["format"], path)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(
                f"{folder / FILE} is missing or damaged. Name a folder that `adapterbook train` "
                "has finished."
            ) from None
        return validated(cls, fields, f"{path} is damaged")


def card(about: About, spec: Spec, files: dict[str, bytes]) -> str:
    """Return the model card of an adapter with these files. It names no file of the user's."""
    method = METHODS[spec.method.name]
    title = method.title or spec.method.name
    if method.trains == "head":
        title = "The frozen model" if about.kind == "generation" else "A linear probe"
    read = [
        column for role, column in about.columns.items() if role not in ("label", "answer", "task")
    ]
    return _CARD.format(
        base="" if about.request.weights else f"base_model: {json.dumps(spec.model)}\n",
        title=title,
        kind=about.kind.replace("_", " "),
        reads=" and ".join(f"`{column}`" for column in read),
        account="\n\n".join(about.account),
        loading=_loading(about.kind, spec, files) if "adapter_config.json" in files else "",
        sketch=_SKETCH if "sketch.safetensors" in files else "",
    )


def _loading(kind: Kind, spec: Spec, files: dict[str, bytes]) -> str:
    """Say how to load an adapter with PEFT alone, and how its inputs were prepared."""
    config, run = json.loads(files["adapter_config.json"]), json.loads(files["run.json"])
    own = config["peft_type"].startswith("ADAPTERBOOK")
    auto, imports, labels, data = "AutoModelForSequenceClassification", "", "", spec.data
    arguments = (
        f", revision={run['revision']!r}" if run["revision"] and ":" not in run["revision"] else ""
    )
    inputs = f"Texts were cut to {data.max_length} tokens."
    if kind == "generation":
        causal = config["task_type"] == "CAUSAL_LM"
        auto = "AutoModelForCausalLM" if causal else "AutoModelForSeq2SeqLM"
        inputs = f"A prompt is any instruction on a line of its own, the input, and `{data.cue!r}`."
    elif kind == "regression":
        arguments += ", num_labels=1, ignore_mismatched_sizes=True"
        inputs += f" The answer is `{run['offset']} + {run['scale']} * logit`."
    else:
        imports = "import json\n\n"
        labels = 'labels = json.load(open("THIS_FOLDER/labels.json"))\n'
        arguments += ",\n    id2label=dict(enumerate(labels)), ignore_mismatched_sizes=True"
    if kind == "image_classification":
        auto, side = (
            "AutoModelForImageClassification",
            data.image_size or "the model's own number of",
        )
        inputs = f"Each image was scaled and cropped at its centre to a square of {side} pixels."
    return _PEFT.format(
        needs=_OWN_TYPE if own else "",
        imports=imports + ("import adapterbook\n" if own else ""),
        auto=auto,
        labels=labels,
        arguments=arguments,
        inputs=inputs,
    )

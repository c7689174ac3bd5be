"""The section of an adapter's README.md that says which method it is, and how to load it."""

import re
from pathlib import Path
from typing import Any

README = "README.md"
START, _END = b"<!-- adapterbook: this section is written anew at each save -->", b"<!-- end -->"
_BLANK_CARD = b"# Model Card for Model ID"
_TEXT = """
## {heading}

{summary}
Load the base model with any quantisation, classes and added tokens that it had in training.

```python
{register}from peft import PeftModel
from {library} import {kind}

base = {kind}.from_pretrained({base!r})
model = PeftModel.from_pretrained(base, "path/to/this/folder")
```
"""


def write_card(folder: Path, title: str, config: Any, exported: bool = False) -> None:
    """Add the section to a folder's model card, or replace it there, and keep all other text."""
    heading, register = f"{title} adapter", "import adapterbook  # makes the method known to PEFT\n"
    summary = f"This is an adapter of the method {title}, and needs the package adapterbook."
    if exported:
        heading, register = "LoRA adapter", ""
        summary = f"This plain LoRA was trained with {title}, and exported by adapterbook."
    module, kind = config.base_class
    library = "transformers" if module.startswith("transformers.") else module
    base = config.base_model_name_or_path or "path/to/the/base/model"
    text = _TEXT.format(
        heading=heading, summary=summary, register=register, library=library, kind=kind, base=base
    )
    section, file = START + text.encode() + _END, folder / README
    card = file.read_bytes() if file.exists() else b"---\nlibrary_name: peft\n---\n"
    # A section that has lost its end mark is the person's own, and so is what follows it.
    if earlier := re.search(START + b"((?!" + START + b").)*?" + _END, card, re.DOTALL):
        card = card.replace(earlier.group(), section)
    else:  # before PEFT's empty form, or after what a person wrote
        before, blank, after = card.partition(_BLANK_CARD)
        card = before.rstrip() + b"\n\n" + section + b"\n\n" + blank + after
    file.write_bytes(card)

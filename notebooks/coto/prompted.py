"""CLIP as a classifier, whose text tower takes the place of a head (Zanella and Ben Ayed 2024)."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import CLIPModel
from transformers.modeling_outputs import ImageClassifierOutput

_SHARPNESS = 100.0


class PromptedClip(CLIPModel):
    """Scores an image by its cosine to one prompt for each class.

    The prompts are encoded at every call, since the text tower has adapters too.
    """

    def set_prompts(self, tokenizer: Any, prompts: Sequence[str]) -> None:
        """Give each class its prompt."""
        limit = self.config.text_config.max_position_embeddings
        tokens = tokenizer(
            list(prompts), padding=True, truncation=True, max_length=limit, return_tensors="pt"
        )
        self.register_buffer("prompt_ids", tokens["input_ids"], persistent=False)
        self.register_buffer("prompt_mask", tokens["attention_mask"], persistent=False)

    def forward(self, pixel_values: Tensor, labels: Tensor | None = None) -> Any:
        found = super().forward(
            input_ids=self.prompt_ids, attention_mask=self.prompt_mask, pixel_values=pixel_values
        )
        logits = _SHARPNESS * (found.image_embeds.float() @ found.text_embeds.float().T).float()
        loss = None if labels is None else cross_entropy(logits, labels)
        return ImageClassifierOutput(loss=loss, logits=logits)

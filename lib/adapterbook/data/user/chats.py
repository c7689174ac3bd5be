"""Chats, as lists of turns."""

from collections.abc import Iterator
from typing import Any

from adapterbook.errors import InputError

_CHATS = ("messages", "conversation", "conversations")  # keys that hold a prompt and its answer
_ASSISTANT = ("assistant", "gpt", "model")


def is_chat(cell: Any) -> bool:
    """Whether a cell is a list of turns, in OpenAI's form or ShareGPT's."""
    turns = cell if isinstance(cell, list) and cell else [None]
    return all(
        isinstance(t, dict) and ("role" in t or {"from", "value"} <= t.keys()) for t in turns
    )


def chat_cells(name: str, chat: list[dict[str, Any]], place: str) -> Iterator[tuple[str, str]]:
    """Give a chat as text. A whole chat's last answer is learnt from all that comes before it."""
    turns = []
    for turn in chat:
        content = turn.get("content", turn.get("value"))
        parts = content if isinstance(content, list) else [{"text": content}]
        texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in parts]
        if turn.get("tool_calls") or not all(isinstance(text, str) for text in texts):
            raise InputError(f"{place} has a turn that is not only text. Remove it, or the row.")
        turns.append((str(turn.get("role", turn.get("from"))).lower(), "\n".join(texts)))
    is_whole = name.lower() in _CHATS
    answer = turns.pop()[1] if is_whole and turns[-1][0] in _ASSISTANT else ""
    is_dialogue = len(turns) > 1 and any(role in _ASSISTANT for role, _ in turns)
    text = "\n\n".join(f"{role}: {said}" if is_dialogue else said for role, said in turns)
    yield from [("prompt", text), ("completion", answer)] if is_whole else [(name, text)]

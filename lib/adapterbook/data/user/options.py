"""What a user may say about their data."""

from dataclasses import dataclass

from adapterbook.data.user.faults import LIMITS
from adapterbook.errors import InputError, unknown

_TASKS = ("text_classification", "regression", "image_classification", "generation")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Overrides. Whatever is left out is inferred. Each field has a flag of the same name.

    Attributes:
        task: ``text_classification``, ``regression``, ``image_classification`` or ``generation``.
        text_column: The input: a text, a prompt or an image.
        pair_column: The second text of a pair.
        label_column: The class, the number or the answer.
        task_column: Makes a sequence, with one task for each of this column's values.
        tasks: Makes a sequence, by dealing the classes into this many tasks.
        header_row: The row that names the columns, counted from 1; 0 if there is none.
        decimal: The decimal mark of numbers written as text, ``.`` or ``,``.
        encoding: The encoding of a text file.
        seed: Decides the splits, and which classes go to which task.
    """

    task: str | None = None
    text_column: str | None = None
    pair_column: str | None = None
    label_column: str | None = None
    task_column: str | None = None
    tasks: int | None = None
    header_row: int | None = None
    decimal: str | None = None
    encoding: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.task is not None:
            object.__setattr__(self, "task", self.task.lower().replace("-", "_"))
            if self.task not in _TASKS:
                raise unknown("task", self.task, _TASKS)
        if self.tasks is not None and self.task_column is not None:
            raise InputError("Give either --tasks or --task-column, not both.")
        if self.tasks is not None and not 1 <= self.tasks <= LIMITS["tasks"]:
            raise InputError(f"--tasks must be from 1 to {LIMITS['tasks']}, not {self.tasks}.")
        if (self.header_row or 0) < 0:
            raise InputError(f"--header-row must be 0 or more, not {self.header_row}.")
        if len(named := [c.strip().lower() for c in self.columns if c]) > len(set(named)):
            raise InputError(f"One column is given two roles: {', '.join(named)}.")
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal must be '.' or ',', not {self.decimal!r}.")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise unknown("encoding", self.encoding, ["utf-8", "utf-16", "cp1252"]) from None

    @property
    def columns(self) -> tuple[str | None, ...]:
        """The names given for the text, its pair, the label and the task."""
        return self.text_column, self.pair_column, self.label_column, self.task_column

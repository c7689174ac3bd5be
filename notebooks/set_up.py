"""The table with which each chapter describes its set-up."""

from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from adapterbook.runs import Lab
from adapterbook.runs.places import book_root
from adapterbook.runs.settings import Settings, load_settings, settings_file


def table(lab: Lab, about: Callable[[Settings], Mapping[str, Any]]) -> pd.DataFrame:
    """Tabulate a description of a chapter's settings, beside that of its paper scale."""
    theirs = load_settings(settings_file(book_root(), lab.chapter), "paper")
    return pd.DataFrame({"Here": about(lab.settings), "The paper scale": about(theirs)})

"""Specs, the training path, records and executors.

Importing this package, and reading records through it, loads no torch.
"""

from adapterbook.runs.adding import register
from adapterbook.runs.lab import Lab
from adapterbook.runs.record import Outcome, Record
from adapterbook.runs.runner import RunsFailed
from adapterbook.runs.spec import Data, Method, Spec, Study, Training
from adapterbook.runs.tuning import Tuning

__all__ = [
    "Data",
    "Lab",
    "Method",
    "Outcome",
    "Record",
    "RunsFailed",
    "Spec",
    "Study",
    "Training",
    "Tuning",
    "register",
]

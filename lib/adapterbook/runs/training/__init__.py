"""The one training path. Importing this loads torch."""

from adapterbook.runs.training.needs import needs_of
from adapterbook.runs.training.run import train
from adapterbook.runs.training.saved import predict, score
from adapterbook.runs.training.timing import time_run, time_setup

__all__ = ["needs_of", "predict", "score", "time_run", "time_setup", "train"]

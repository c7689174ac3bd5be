"""The one training path. Importing this loads torch."""

from adapterbook.runs.training.run import step_seconds, train
from adapterbook.runs.training.saved import predict, score

__all__ = ["predict", "score", "step_seconds", "train"]

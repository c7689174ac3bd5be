"""From a user's file to a model, and from that model to answers. Importing this loads no torch."""

from adapterbook.apply.predicting import predict
from adapterbook.apply.training import train

__all__ = ["predict", "train"]

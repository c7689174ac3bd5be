"""With this folder on PYTHONPATH, a new process gets the fake training path."""

import sys

import fake_train

sys.modules["adapterbook.runs.training"] = fake_train

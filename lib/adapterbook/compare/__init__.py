"""Which method suits a user's own data. Importing this loads no torch."""

from adapterbook.compare.flow import compare
from adapterbook.compare.result import Comparison

__all__ = ["Comparison", "compare"]

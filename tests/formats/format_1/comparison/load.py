from pathlib import Path

from adapterbook.runs.training import predict, score

folder = Path(__file__).parent
adapter = folder / "adapter"

# The reported test score: 100.00
print(score(adapter, folder=folder / "data"))

# One answer for each input. Put your own in the lists.
inputs = {'text': ['aaaaaaaaaaaa']}
print(predict(adapter, inputs))

"""Tables, plots, intervals and verdicts."""

"""Speed and memory of the methods. Run ``python -m benchmarks --help`` from a checkout."""

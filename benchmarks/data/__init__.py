"""What feeding a job costs: `python -m benchmarks.data`."""

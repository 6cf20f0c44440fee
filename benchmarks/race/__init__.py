"""The parts of `speed.py`: the workloads, the contenders, and how they take turns."""

import os

# The tests run side by side, and torch's threads would fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

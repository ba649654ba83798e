"""Runs the tests of the files here whose names begin with TEST_SERVER. See `run`."""

import importlib
import os
from pathlib import Path

import cluster
import ranks

ranks.start()
cluster.emulate_nodes()
files = sorted(Path(__file__).parent.glob(f"{os.environ['TEST_SERVER']}_*.py"))
ranks.run(*(importlib.import_module(file.stem) for file in files))

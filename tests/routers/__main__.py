"""Runs this folder's tests in a network namespace, since Dynamo listens on every interface."""

import sys
from pathlib import Path

import pytest

from harness import isolation

if not isolation.is_isolated():
    isolation.reexecute_isolated(["-m", __package__, *sys.argv[1:]], {})
isolation.bring_up_loopback()
sys.exit(pytest.main([str(Path(__file__).parent), *sys.argv[1:]]))

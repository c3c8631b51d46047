import sys
from pathlib import Path

import pytest


@pytest.fixture
def serve(cluster, registry):
    def serve(*options, fault=None):
        program = (
            {"program": (sys.executable, Path(__file__).with_name("crashing.py"), fault)} if fault else {}
        )
        return cluster.serve(registry.location, "--fixed-threshold", *options, **program)

    return serve

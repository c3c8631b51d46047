import pytest

from tests.stream.worker.checks import with_fault


@pytest.fixture
def serve(cluster, registry):
    def serve(*options, fault=None):
        program = {"program": with_fault(fault)} if fault else {}
        return cluster.serve(registry.location, "--fixed-threshold", *options, **program)

    return serve

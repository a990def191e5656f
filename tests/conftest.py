import pytest

import tests.zoo


@pytest.fixture(scope="session")
def zoo():
    """Tiny models from the real exporters: `zoo.checkpoint(arch)`, `zoo.model(arch, form)`."""
    return tests.zoo

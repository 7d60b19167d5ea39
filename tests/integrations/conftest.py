import pytest
import torch

from tests.integrations.models import small_v4, with_routed_copy


@pytest.fixture(autouse=True)
def without_autograd():
    with torch.no_grad():
        yield


@pytest.fixture
def pair():
    """A small stock V4 and its accelerated copy."""
    return with_routed_copy(small_v4())

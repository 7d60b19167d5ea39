import pytest

from ops.deepseek_v4 import write_random_checkpoint


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Tiny, with a layer of each kind. Its indexer has to choose from the 68th token on."""
    return write_random_checkpoint(tmp_path_factory.mktemp("v4"), (0, 4, 128), index_topk=16, num_experts_per_tok=2)

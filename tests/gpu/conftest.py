import fcntl

import pytest
import torch


@pytest.fixture
def roomy_card(tmp_path_factory):
    """Parallel workers share the card, so they take turns here."""
    with (tmp_path_factory.getbasetemp().parent / "roomy_card.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 24 << 30:
            pytest.skip("needs 24 GiB of free GPU memory")
        yield
        torch.cuda.empty_cache()

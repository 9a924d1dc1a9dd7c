import pytest

from fake_card import FakeCard
from kernels_py._runtime.tuning import advisor


@pytest.fixture
def card(table_path):
    with pytest.MonkeyPatch.context() as patch, FakeCard(patch) as card:
        advisor.install()
        yield card

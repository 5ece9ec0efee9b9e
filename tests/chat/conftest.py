import pytest

from tests.chat.chats import letter_tokenizer
from tests.data.conftest import open_corpus  # noqa: F401


@pytest.fixture
def letters():
    return letter_tokenizer()

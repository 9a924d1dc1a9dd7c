import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from checkpoints import LLAMA, VOCABULARY
from kernels_py._cli import main
from support import FP16

CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ {'user': 'w3', 'assistant': 'w4'}[turn.role] }} {{ turn.content }} "
    "{% endfor %}{% if add_generation_prompt %}w4{% endif %}"
)


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    """The folder of a tiny chat model, whose token n is the word wn."""
    folder = tmp_path_factory.mktemp("dense")
    torch.manual_seed(0)
    # Weights this large make each token depend on all those before it.
    config = transformers.LlamaConfig(**LLAMA, eos_token_id=None, initializer_range=0.1)
    transformers.LlamaForCausalLM(config).to(FP16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=CHAT_TEMPLATE)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def rounded(dense, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rounded")
    assert main(["convert", str(dense), str(folder), "--group-size", "64"]) == 0
    return folder

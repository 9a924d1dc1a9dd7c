"""A tokenizer for the small random checkpoints, whose token 7 is the word w7."""

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from checkpoints import VOCABULARY

# w1, w2 and w3 open a system message, a user's turn and a reply.
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ {'system': 'w1', 'user': 'w2', 'assistant': 'w3'}[message.role] }} {{ message.content }} "
    "{% endfor %}{% if add_generation_prompt %}w3{% endif %}"
)


def add_tokenizer(folder, **options):
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **options).save_pretrained(folder)
    return folder


def tokens_of(text):
    return [int(word.removeprefix("w")) for word in text.split()]

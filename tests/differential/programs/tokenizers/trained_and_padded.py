"""A tokenizer is trained in one call, and used with the script's padding in another."""

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import coexist


@coexist.task
def train(texts):
    tokenizer = Tokenizer(models.WordLevel(unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator(texts, trainers.WordLevelTrainer(special_tokens=["[UNK]"], show_progress=False))
    return tokenizer


@coexist.task
def encode(tokenizer, texts):
    return [encoding.ids for encoding in tokenizer.encode_batch(texts)]


def main():
    tokenizer = train(["a a a b b c"])
    tokenizer.enable_padding(length=4)
    encode(tokenizer, ["a c", "b d a"])


if __name__ == "__main__":
    main()

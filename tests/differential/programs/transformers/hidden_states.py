"""A BERT model and its tokenizer are built in the script, and give hidden states and attentions."""

import torch
import transformers

import coexist

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "film"]
tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})
sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
transformers.set_seed(0)
model = transformers.BertModel(transformers.BertConfig(vocab_size=7, attn_implementation="eager", **sizes)).eval()


@coexist.task
def embed(texts):
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        return model(**batch, output_hidden_states=True, output_attentions=True)


def main():
    output = embed(["good film", "bad"])
    print(len(output.hidden_states), output["attentions"][0].shape[-1])


if __name__ == "__main__":
    main()

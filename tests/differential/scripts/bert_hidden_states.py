"""A transformers model that the script has built gives its hidden states."""

import coexist, torch, transformers

sizes = dict(vocab_size=4, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
model = transformers.BertModel(transformers.BertConfig(**sizes)).eval()
(states,) = coexist.launch(lambda: model(torch.tensor([[1, 2]]), output_hidden_states=True).hidden_states)
assert states is not None and len(states) == 2

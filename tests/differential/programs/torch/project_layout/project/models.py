from torch import nn

from project.config import options


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(options.words, options.width, padding_idx=0)
        self.encode = nn.TransformerEncoderLayer(options.width, 1, 4, batch_first=True)
        self.out = nn.Linear(options.width, options.words, bias=False)
        self.out.weight = self.embed.weight

    def forward(self, tokens):
        return self.out(self.encode(self.embed(tokens)))

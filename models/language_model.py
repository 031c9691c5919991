"""The LSTM language model of Zaremba et al. (2014). The defaults are those of their large model."""

from torch import Tensor, nn

Hidden = tuple[Tensor, ...]


class LanguageModel(nn.Module):
    def __init__(
        self, num_classes: int, hidden_size: int = 1500, layers: int = 2, dropout: float = 0.65
    ) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(num_classes, hidden_size)
        between_layers = dropout if layers > 1 else 0
        self.lstm = nn.LSTM(hidden_size, hidden_size, layers, batch_first=True, dropout=between_layers)
        self.sm_fc = nn.Linear(hidden_size, num_classes)
        self.dropout = nn.Dropout(dropout)
        for weight in (self.word_embeddings.weight, self.sm_fc.weight):
            nn.init.uniform_(weight, -0.1, 0.1)
        nn.init.zeros_(self.sm_fc.bias)

    def forward(self, words: Tensor, hidden: Hidden | None = None) -> tuple[Tensor, Hidden]:
        """From streams x steps of word ids to the next words' logits, and the state after the last step."""
        embedded = self.dropout(self.word_embeddings(words))
        features, after = self.lstm(embedded, hidden and tuple(state.to(embedded) for state in hidden))
        return self.sm_fc(self.dropout(features)), after

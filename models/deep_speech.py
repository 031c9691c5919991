"""Deep Speech 2 (Amodei et al., 2015), with unidirectional LSTMs and a lookahead convolution."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_FREQUENCIES_AFTER_CONVOLUTIONS = 41  # of a spectrogram's 161
_LOOKAHEAD = 20  # frames
_CEILING = 20  # of the clipped ReLU


class DeepSpeech(nn.Module):
    def __init__(self, num_classes: int, hidden_size: int = 800, layers: int = 5, channels: int = 32) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            [
                nn.Conv2d(1, channels, (41, 11), stride=2, padding=(20, 5)),
                nn.BatchNorm2d(channels),
                nn.Hardtanh(0, _CEILING),
                nn.Conv2d(channels, channels, (21, 11), stride=(2, 1), padding=(10, 5)),
                nn.BatchNorm2d(channels),
                nn.Hardtanh(0, _CEILING),
            ]
        )
        widths = [channels * _FREQUENCIES_AFTER_CONVOLUTIONS] + [hidden_size] * (layers - 1)
        self.norms = nn.ModuleList([nn.Identity(), *map(nn.BatchNorm1d, widths[1:])])
        self.lstms = nn.ModuleList(nn.LSTM(width, hidden_size, batch_first=True) for width in widths)
        self.lookahead = nn.Conv1d(hidden_size, hidden_size, _LOOKAHEAD + 1, groups=hidden_size, bias=False)
        self.last_norm = nn.BatchNorm1d(hidden_size)
        self.classifier = nn.Linear(hidden_size, num_classes, bias=False)

    def forward(self, spectrograms: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Return utterances x frames of logits, and each one's number of frames, which is halved.

        Padding is zeroed after each layer, so in eval mode an utterance's logits do not depend on its batch.
        """
        frames, device = (frames + 1) // 2, spectrograms.device
        places = torch.arange((spectrograms.shape[-1] + 1) // 2, device=device)
        is_speech = places < frames.to(device, non_blocking=True)[:, None, None]
        features = spectrograms[:, None]
        for layer in self.convolutions:
            features = layer(features) * is_speech[:, None]
        features = features.flatten(1, 2)
        for norm, lstm in zip(self.norms, self.lstms, strict=True):
            features = lstm(norm(features).mT)[0].mT * is_speech
        features = functional.hardtanh(self.lookahead(functional.pad(features, (0, _LOOKAHEAD))), 0, _CEILING)
        return self.classifier(self.last_norm(features).mT), frames

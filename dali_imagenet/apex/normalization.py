"""apex.normalization. torch's own layer has the same keys, and a fused kernel too."""

from torch.nn import LayerNorm as FusedLayerNorm

__all__ = ["FusedLayerNorm"]

"""The model families that the suites use, at any size. They need nothing but torch."""

from refcompiler.testing.zoo.assorted import CachingDecoder, LSTMTagger, UNet
from refcompiler.testing.zoo.convolutional import MobileNet, ResNet
from refcompiler.testing.zoo.transformers import GPT2, Bert, ViT

__all__ = ["GPT2", "Bert", "CachingDecoder", "LSTMTagger", "MobileNet", "ResNet", "UNet", "ViT"]

"""The model families that the suites use, at any size. They need nothing but torch."""

from refcompiler.testing.zoo.assorted import CachingDecoder, LSTMTagger, UNet
from refcompiler.testing.zoo.convolutional import ConvNeXt, MobileNet, ResNet
from refcompiler.testing.zoo.llama import Llama
from refcompiler.testing.zoo.transformers import GPT2, Bert, ViT, WhisperEncoder

__all__ = [
    "GPT2",
    "Bert",
    "CachingDecoder",
    "ConvNeXt",
    "LSTMTagger",
    "Llama",
    "MobileNet",
    "ResNet",
    "UNet",
    "ViT",
    "WhisperEncoder",
]

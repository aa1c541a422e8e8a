"""Well-known architectures as `nn.Module`s, each built from its `Config` and a key, or from published weights."""

from ofx.models.base import PretrainedModel
from ofx.models.bert import BERT, RoBERTa, XLMRoBERTa
from ofx.models.dinov2 import DINOv2
from ofx.models.gemma import Gemma, Gemma2, Gemma3
from ofx.models.generation import GenerationConfig, TextGenerator
from ofx.models.gpt2 import GPT2
from ofx.models.llama import Llama
from ofx.models.mistral import Mistral, Mixtral
from ofx.models.pretrained import from_pretrained
from ofx.models.qwen import Qwen2, Qwen3
from ofx.models.resnet import ResNet
from ofx.models.streaming import TextStreamer
from ofx.models.swin import Swin
from ofx.models.t5 import T5
from ofx.models.vit import ViT
from ofx.models.whisper import Whisper
from ofx.models.wide_and_deep import WideAndDeep

__all__ = [
    "BERT", "DINOv2", "GPT2", "Gemma", "Gemma2", "Gemma3", "GenerationConfig", "Llama", "Mistral", "Mixtral",
    "PretrainedModel", "Qwen2", "Qwen3", "ResNet", "RoBERTa", "Swin", "T5", "TextGenerator", "TextStreamer", "ViT",
    "Whisper", "WideAndDeep", "XLMRoBERTa", "from_pretrained",
]  # fmt: skip

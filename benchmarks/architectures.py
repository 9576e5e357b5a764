"""Small `transformers` architectures with random weights, exported with dynamic shapes."""

import importlib
from dataclasses import dataclass, field

import numpy as np

from benchmarks.downloads import export, made_once
from benchmarks.exports import wrapped
from benchmarks.zoo import Model

_BATCH, _LENGTH, _SOURCE = (1, 2, 8), (2, 64, 128), (2, 48, 128)
_SMALL = {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 256,
    "vocab_size": 500,
    "pad_token_id": 0,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
SEQ2SEQ = {
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 256,
    "decoder_ffn_dim": 256,
}
T5 = {"d_kv": 32, "d_ff": 256, "num_decoder_layers": 2}
PATCHES = {"image_size": 64, "patch_size": 8}
WAVE = {"conv_dim": (32, 32), "conv_stride": (5, 4), "conv_kernel": (10, 4)}
# For each kind of model: its inputs, with a range for each dynamic dimension.
_INPUTS = {
    "text": {"input_ids": (_BATCH, _LENGTH), "attention_mask": (_BATCH, _LENGTH)},
    "seq2seq": {
        "input_ids": (_BATCH, _SOURCE),
        "attention_mask": (_BATCH, _SOURCE),
        "decoder_input_ids": (_BATCH, _LENGTH),
    },
    "image": {"pixel_values": (_BATCH, 3, 64, 64)},
    "features": {"input_features": (_BATCH, 16, 64), "decoder_input_ids": (_BATCH, _LENGTH)},
    "frames": {"input_features": (_BATCH, _LENGTH, 160)},
    "spectrum": {"input_values": (_BATCH, 64, 32)},
    "video": {"pixel_values": (_BATCH, 4, 3, 64, 64)},
    "picture": {"pixel_values": (_BATCH, 3, 128, 128)},
    "audio": {"input_values": (_BATCH, (800, 1600, 3200))},
}
_NAMES = {_BATCH: "batch", _LENGTH: "length", _SOURCE: "source"}


@dataclass(frozen=True)
class Architecture:
    config: str
    kind: str
    # An ellipsis leaves one of the usual small sizes out.
    settings: dict = field(default_factory=dict)
    # None leaves the choice to transformers, which takes SDPA where the model has it.
    attention: str | None = None
    dynamo: bool = True
    # From 23 on, PyTorch writes SDPA as ONNX's Attention.
    opset: int | None = None
    # The class of transformers that makes the model.
    maker: str = "AutoModel"

    def request(self, point=1):
        """At that point of the ranges. The last sequence of a batch is padded."""
        generator, feed = np.random.default_rng(0), {}
        for name, dims in _INPUTS[self.kind].items():
            shape = [dim if isinstance(dim, int) else dim[point] for dim in dims]
            if name == "attention_mask":
                feed[name] = np.ones(shape, np.int64)
                feed[name][-1, shape[1] // 2 :] = 0
            elif name.endswith("ids"):
                feed[name] = generator.integers(3, _SMALL["vocab_size"], shape)
            else:
                feed[name] = generator.standard_normal(shape, np.float32)
        return feed

    def export(self, path):
        import torch

        transformers = importlib.import_module("transformers")
        torch.manual_seed(0)
        kind = getattr(transformers, f"{self.config}Config")
        settings = _SMALL | self.settings
        config = kind(**{name: each for name, each in settings.items() if each is not ...})
        config.use_cache = False
        model = getattr(transformers, self.maker).from_config(
            config, attn_implementation=self.attention
        )
        # The exporter drops a bias that is zero, and shares weights that are equal.
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.ndim == 1:
                    parameter += 0.05 * torch.randn_like(parameter)
        feed = self.request()
        module = wrapped(model, lambda m, *inputs: m(**dict(zip(feed, inputs, strict=True)))[0])
        axes = {
            name: {
                n: _NAMES.get(dim, "time") for n, dim in enumerate(dims) if isinstance(dim, tuple)
            }
            for name, dims in _INPUTS[self.kind].items()
        }
        dynamic = (
            {"dynamic_shapes": (tuple(axes.values()),)} if self.dynamo else {"dynamic_axes": axes}
        )
        export(module, feed, path, dynamo=self.dynamo, opset_version=self.opset, **dynamic)

    def model(self, name):
        requests = [self.request(point) for point in range(3)]
        shapes = {each: tuple(feed[each].shape for feed in requests) for each in requests[0]}
        return Model(made_once(self.export, f"small-{name}"), lambda: requests[:2], shapes)


_A = Architecture
_ARCHITECTURES = {
    "albert": _A("Albert", "text", {"embedding_size": 64}),
    "bart": _A("Bart", "seq2seq", SEQ2SEQ),
    "beit": _A("Beit", "image", PATCHES | {"use_relative_position_bias": True}, "eager"),
    "bert": _A("Bert", "text"),
    "bert-eager": _A("Bert", "text", attention="eager"),
    "bert-opset23": _A("Bert", "text", opset=23),
    "bert-torchscript": _A("Bert", "text", dynamo=False),
    "bert-torchscript-eager": _A("Bert", "text", attention="eager", dynamo=False, opset=14),
    "bloom": _A("Bloom", "text"),
    "clip-text": _A("CLIPText", "text", {"max_position_embeddings": 128}),
    "clip-vision": _A("CLIPVision", "image", PATCHES),
    "convnext": _A(
        "ConvNext", "image", {"num_stages": 2, "hidden_sizes": [32, 64], "depths": [1, 1]}
    ),
    "deberta-v2": _A(
        "DebertaV2", "text", {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
    ),
    "deit": _A("DeiT", "image", PATCHES, attention="eager"),
    "dinov2": _A("Dinov2", "image", PATCHES),
    "distilbert": _A("DistilBert", "text", {"hidden_dim": 256}),
    "electra": _A("Electra", "text", dynamo=False),
    "falcon": _A("Falcon", "text"),
    "gemma": _A("Gemma", "text", GROUPED),
    "gemma2": _A("Gemma2", "text", GROUPED, attention="eager"),
    "gpt-neox": _A("GPTNeoX", "text"),
    "gpt2": _A("GPT2", "text"),
    "gpt2-eager": _A("GPT2", "text", attention="eager"),
    "gpt2-opset23": _A("GPT2", "text", opset=23),
    "gptj": _A("GPTJ", "text", {"rotary_dim": 16}),
    "hubert": _A("Hubert", "audio", WAVE),
    "llama": _A("Llama", "text", GROUPED),
    "llama-eager": _A("Llama", "text", GROUPED, attention="eager"),
    "llama-torchscript": _A("Llama", "text", GROUPED, dynamo=False),
    "marian": _A("Marian", "seq2seq", SEQ2SEQ | {"decoder_start_token_id": 0}, attention="eager"),
    "mistral": _A("Mistral", "text", GROUPED | {"sliding_window": 32}),
    "mobilenet-v2": _A(
        "MobileNetV2", "image", {"depth_multiplier": 0.35, "initializer_range": 0.2}
    ),
    "modernbert": _A("ModernBert", "text", {"local_attention": 32}),
    "mpnet": _A("MPNet", "text", {"pad_token_id": 1}),
    "olmo2": _A("Olmo2", "text"),
    "opt": _A("OPT", "text", {"ffn_dim": 256, "word_embed_proj_dim": 128}),
    "phi": _A("Phi", "text"),
    "phi3": _A("Phi3", "text"),
    "qwen2": _A("Qwen2", "text", GROUPED),
    "qwen3": _A("Qwen3", "text", GROUPED),
    "roberta": _A("Roberta", "text"),
    "segformer": _A(
        "Segformer",
        "image",
        {
            "num_encoder_blocks": 2,
            "depths": [1, 1],
            "hidden_sizes": [32, 64],
            "num_attention_heads": [1, 2],
        },
    ),
    "siglip-vision": _A("SiglipVision", "image", PATCHES),
    "stablelm": _A("StableLm", "text", {"num_key_value_heads": 4}),
    "starcoder2": _A("Starcoder2", "text", GROUPED),
    "swin": _A(
        "Swin",
        "image",
        {
            "image_size": 64,
            "embed_dim": 32,
            "depths": [2, 2],
            "num_heads": [1, 2],
            "window_size": 4,
            "num_attention_heads": [1, 2],
        },
        attention="eager",
    ),
    "t5": _A("T5", "seq2seq", T5, attention="eager"),
    "vit": _A("ViT", "image", PATCHES),
    "vit-torchscript": _A("ViT", "image", PATCHES, dynamo=False),
}
ARCHITECTURES = {f"small-{name}": each.model(name) for name, each in _ARCHITECTURES.items()}

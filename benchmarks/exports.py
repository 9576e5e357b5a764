"""The models that are published for PyTorch only, exported to ONNX."""

import numpy as np

from benchmarks.downloads import export, made_once

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAN_T5 = "google/flan-t5-small"


def wrapped(model, forward):
    """A module with plain tensors for its inputs and outputs."""
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            return forward(self.model, *inputs)

    return Wrapper()


def _dynamic(*axes):
    """For a wrapped module: the one dynamic axis of each input, or None."""
    import torch

    return (tuple({} if axis is None else {axis: torch.export.Dim.DYNAMIC} for axis in axes),)


@made_once
def resnet(path):
    from transformers import ResNetForImageClassification

    module = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    example = {"pixel_values": np.zeros((1, 3, 224, 224), np.float32)}
    export(module, example, path, output_names=["logits"], external_data=False)


@made_once
def vit(path):
    from transformers import ViTForImageClassification

    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    example = {"pixel_values": np.zeros((2, 3, 224, 224), np.float32)}
    export(wrapped(model, lambda m, x: m(x).logits), example, path, dynamic_shapes=_dynamic(0))


@made_once
def whisper_encoder(path):
    from transformers import WhisperModel

    module = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    export(module, {"input_features": np.zeros((1, 80, 3000), np.float32)}, path)


@made_once
def whisper_decoder(path):
    from transformers import WhisperModel

    def forward(decoder, ids, encoded):
        return decoder(ids, encoder_hidden_states=encoded, use_cache=False).last_hidden_state

    module = wrapped(WhisperModel.from_pretrained("openai/whisper-tiny").decoder, forward)
    example = {
        "input_ids": np.ones((1, 4), np.int64),
        "encoded": np.zeros((1, 1500, 384), np.float32),
    }
    export(module, example, path, dynamic_shapes=_dynamic(1, None))


@made_once
def flan_t5_encoder(path):
    from transformers import T5EncoderModel

    def forward(model, ids, mask):
        return model(ids, attention_mask=mask).last_hidden_state

    # PyTorch cannot export this model's fused attention.
    model = T5EncoderModel.from_pretrained(FLAN_T5, attn_implementation="eager")
    _export_on_tokens(wrapped(model, forward), path)


def _export_on_tokens(module, path):
    example = {name: np.ones((2, 5), np.int64) for name in ("input_ids", "attention_mask")}
    export(module, example, path, dynamic_shapes=(({0: "batch", 1: "length"},) * 2,))


@made_once
def wav2vec2(path):
    from transformers import Wav2Vec2ForCTC

    model = Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    example = {"input_values": np.zeros((1, 16000), np.float32)}
    export(wrapped(model, lambda m, x: m(x).logits), example, path, dynamic_shapes=_dynamic(1))


@made_once
def detr(path):
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    # The checkpoint names its backbone as timm does. transformers has the same network.
    stage = {rf"layer{n + 1}\.(\d+)\.": rf"encoder.stages.{n}.layers.\1." for n in range(4)}
    parts = {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
    for n in range(3):
        parts |= {
            f"conv{n + 1}": f"layer.{n}.convolution",
            f"bn{n + 1}": f"layer.{n}.normalization",
        }
    names = {a + old: b + new for a, b in stage.items() for old, new in parts.items()}
    names |= {"conv1": "embedder.embedder.convolution", "bn1": "embedder.embedder.normalization"}
    model, found = DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50",
        config=DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91),
        key_mapping={rf"conv_encoder\.model\.{a}": f"model.{b}" for a, b in names.items()},
        output_loading_info=True,
    )
    assert not found["missing_keys"], found["missing_keys"]
    example = {"pixel_values": np.zeros((1, 3, 480, 640), np.float32)}
    export(wrapped(model, lambda m, x: m(x).to_tuple()[:2]), example, path)


def decoder_with_cache(model, path):
    import torch
    from transformers import DynamicCache

    def forward(model, ids, *past):
        cache = DynamicCache()
        for layer, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*pair, layer)
        logits = model(ids, past_key_values=cache, use_cache=True).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))

    layers = model(torch.ones(1, 5, dtype=torch.int64), use_cache=True).past_key_values.layers
    shape = tuple(layers[0].keys.shape)
    past = {f"past_{n}": np.zeros(shape, np.float32) for n in range(2 * len(layers))}
    example = {"input_ids": np.ones((1, 3), np.int64)} | past
    export(wrapped(model, forward), example, path, dynamic_shapes=_dynamic(1, *[2] * len(past)))


def _pretrained_decoder(name, path):
    import torch
    from transformers import AutoModelForCausalLM

    decoder_with_cache(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), path)


@made_once
def gpt2(path):
    _pretrained_decoder("distilbert/distilgpt2", path)


@made_once
def gpt2_without_cache(path):
    from transformers import AutoModelForCausalLM

    def forward(model, ids, mask):
        return model(ids, attention_mask=mask, use_cache=False).logits

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    _export_on_tokens(wrapped(model, forward), path)


@made_once
def smollm2(path):
    _pretrained_decoder(SMOLLM2, path)

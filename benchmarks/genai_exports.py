"""Tiny decoders with random weights, as onnxruntime-genai's model builder exports them."""

import subprocess
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks.downloads import made_once

# The builder takes any layer that is as wide as the vocabulary for the head.
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 96}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
_SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_WINDOWED = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
_HYBRID = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
_HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
_HYBRID |= {"linear_num_value_heads": 4, "rope_parameters": {"rope_type": "default"}}
_HYBRID["rope_parameters"] |= {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
_VISION = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 64}
ARCHITECTURES = {
    "Llama": ("LlamaConfig", {}),
    "Qwen3": ("Qwen3Config", {"head_dim": 16}),
    "Gemma 3": ("Gemma3TextConfig", {"head_dim": 16, "query_pre_attn_scalar": 16, **_WINDOWED}),
    "Mistral": ("MistralConfig", {"sliding_window": 16}),
    "Phi-3": ("Phi3Config", {"original_max_position_embeddings": 32, "rope_scaling": _LONG_ROPE}),
    "LFM2": ("Lfm2Config", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 64}),
    "gpt-oss": (
        "GptOssConfig",
        {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, **_WINDOWED},
    ),
    "Qwen3.5": ("Qwen3_5Config", _HYBRID),
}
# The builder's names for the providers, each with the precision that it is exported in.
PROVIDERS = {"cpu": "fp32", "cuda": "fp16", "NvTensorRtRtx": "fp16"}


def _export_for_all(name, path):
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    kind, sizes = ARCHITECTURES[name]
    sizes, maker = _SIZES | sizes | {"initializer_range": 0.1}, transformers.AutoModelForCausalLM
    if "text_config" in getattr(transformers, kind).sub_configs:
        sizes = {"text_config": sizes, "vision_config": _VISION}
        maker = transformers.AutoModelForImageTextToText
    config = getattr(transformers, kind)(**sizes)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(96)}, "0"))
    with tempfile.TemporaryDirectory() as source:
        maker.from_config(config).save_pretrained(source)
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
        # Its modules import each other by bare names, so it runs in a process of its own.
        subprocess.run([sys.executable, "-m", __name__, source, path.parent], check=True)


def export(name, provider):
    """The model's path. It does not exist if the builder has refused."""
    made = made_once(partial(_export_for_all, name), f"genai-{name.replace(' ', '')}")
    return made().parent / provider / "model.onnx"


def _with_flat_rope(config):
    """The builder reads Gemma 3's two rotary bases where an older transformers had them."""
    if local := getattr(config, "rope_parameters", {}).get("sliding_attention"):
        config.rope_local_base_freq = local["rope_theta"]
        config.rope_parameters = config.rope_parameters["full_attention"]


if __name__ == "__main__":
    # Importing the package would load its native library, which the builder does not need.
    sys.path[0] = str(Path(find_spec("onnxruntime_genai").origin).with_name("models"))
    import builder

    source, folder = sys.argv[1:]
    for provider, precision in PROVIDERS.items():
        given = None, source, f"{folder}/{provider}", precision, provider, f"{source}/cache"
        try:
            options = builder.parse_extra_options(*given, ["hf_token=false"])
            _with_flat_rope(options["hf_details"]["hf_config"])
            builder.create_model(*given, **options)
        except Exception as error:
            print(f"The builder refuses {provider}: {error!r}", file=sys.stderr)

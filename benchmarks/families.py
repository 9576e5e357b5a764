"""Tiny random exports of diffusion, segmentation, depth, vision-language and expert models.

Each stands as it was exported, and as ONNX Runtime's optimizer leaves it, where that has a recipe.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks.downloads import export, made_once
from benchmarks.exports import wrapped
from benchmarks.zoo import Model

_TEXT = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 96}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
_PICTURES = {"pixel_values": lambda n: (n, 3, 64, 64)}


@dataclass(frozen=True)
class Family:
    # Returns the PyTorch model, and a function of it and the inputs.
    make: Callable
    # For each input, a function from a request's size to the input's shape, or to its value.
    inputs: dict
    sizes: tuple = (1, 2, 4)
    # The name of the optimizer's recipe.
    recipe: str | None = None
    # Whether the values of an input decide shapes, so that samples must give the ranges.
    is_sampled: bool = False
    # The optimizer's patterns are those of the TorchScript exporter, which cannot export all.
    dynamo: bool = False

    def request(self, size):
        random, feed = np.random.default_rng(0), {}
        for name, of_size in self.inputs.items():
            if not isinstance(given := of_size(size), tuple):
                feed[name] = given
            elif name == "input_ids":
                feed[name] = random.integers(3, _TEXT["vocab_size"], given)
            else:
                feed[name] = random.standard_normal(given, np.float32)
        return feed

    def requests(self):
        return list(map(self.request, self.sizes))

    def shapes(self):
        feeds = self.requests()
        return {name: tuple(feed[name].shape for feed in feeds) for name in self.inputs}

    def export(self, path):
        import torch

        torch.manual_seed(0)
        model, forward = self.make()
        # The exporter drops a bias that is zero, and some layers start with weights of zero.
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.05 * torch.randn_like(parameter)
        axes = {
            name: {
                n: "size_" + "_".join(map(str, each))
                for n, each in enumerate(zip(*shapes, strict=True))
                if len({*each}) > 1
            }
            for name, shapes in self.shapes().items()
        }
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": axes}
        if self.dynamo:
            options = {"opset_version": 18, "dynamic_shapes": (tuple(axes.values()),)}
        export(wrapped(model, forward), self.request(self.sizes[1]), path, **options)

    def models(self, name):
        def optimize(path):
            from onnxruntime.transformers.optimizer import FusionOptions, optimize_model

            options = FusionOptions(self.recipe)
            # Its fusion of a VAE's attention raises on today's NumPy.
            options.enable_attention = self.recipe != "vae"
            given = {"optimization_options": options, "opt_level": 0}
            optimize_model(str(exported()), self.recipe, **given).save_model_to_file(str(path))

        exported = made_once(self.export, f"family-{name}")
        shapes = {} if self.is_sampled else self.shapes()
        model = partial(Model, feeds=self.requests, shapes=shapes, sampled=self.is_sampled)
        found = {name: model(exported)}
        if self.recipe:
            optimized = made_once(optimize, f"family-{name}-optimized")
            found[f"{name}-optimized"] = model(optimized, float_model=name)
        return found


def _unet():
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
        attention_head_dim=2,
        norm_num_groups=8,
    )
    model.set_default_attn_processor()
    return model, lambda m, *inputs: m(*inputs).sample


def _vae():
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "block_out_channels": (32, 64)}
    model = AutoencoderKL(**blocks, up_block_types=["UpDecoderBlock2D"] * 2, norm_num_groups=8)
    model.set_default_attn_processor()
    return model, lambda m, latents: m.decode(latents).sample


_DIT = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16}
_DIT |= {"joint_attention_dim": 32, "pooled_projection_dim": 32}
_PROMPT = {
    "text": lambda n: (n, 7, 32),
    "pooled": lambda n: (n, 32),
    "timestep": lambda n: np.full(n, 0.5, np.float32),
}


def _sd3():
    from diffusers import SD3Transformer2DModel

    sizes = {"sample_size": 16, "in_channels": 4, "out_channels": 4, "pos_embed_max_size": 16}
    model = SD3Transformer2DModel(**_DIT, **sizes, caption_projection_dim=32)
    return model, lambda m, *inputs: m(*inputs).sample


def _flux():
    from diffusers import FluxTransformer2DModel

    sizes = {"in_channels": 16, "num_single_layers": 1, "axes_dims_rope": (4, 6, 6)}
    return FluxTransformer2DModel(**_DIT, **sizes), lambda m, *inputs: m(*inputs).sample


def _sam2():
    from transformers import Sam2Config, Sam2Model

    backbone = {"model_type": "sam2_hiera_det_model", "image_size": [128, 128], "hidden_size": 16}
    backbone |= {"blocks_per_stage": [1, 2, 2, 1], "embed_dim_per_stage": [16, 32, 64, 128]}
    backbone |= {"global_attention_blocks": [4], "window_size_per_stage": [8, 4, 4, 2]}
    vision = {"backbone_config": backbone, "backbone_channel_list": [128, 64, 32, 16]}
    vision |= {"backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]], "fpn_hidden_size": 64}
    config = Sam2Config(
        vision_config=vision,
        prompt_encoder_config={"hidden_size": 64, "image_size": 128},
        mask_decoder_config={"hidden_size": 64, "mlp_dim": 128, "num_attention_heads": 2},
    )
    return Sam2Model(config), lambda m, *inputs: m(*inputs).pred_masks


def _rt_detr():
    from transformers import RTDetrV2Config, RTDetrV2ForObjectDetection

    backbone = {"model_type": "rt_detr_resnet", "out_indices": [2, 3, 4], "depths": [1] * 4}
    sizes = {"encoder_in_channels": [32, 64, 64], "decoder_in_channels": [64] * 3, "d_model": 64}
    sizes |= {"encoder_hidden_dim": 64, "decoder_layers": 2, "num_queries": 84, "num_labels": 4}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = RTDetrV2Config(backbone_config=backbone | {"hidden_sizes": [32, 32, 64, 64]}, **sizes)
    # With random weights the queries' order is a toss-up, so the output has none.
    return RTDetrV2ForObjectDetection(config), lambda m, x: m(x).pred_boxes.mean(1)


def _depth():
    from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation

    backbone = {"model_type": "dinov2", "hidden_size": 64, "num_hidden_layers": 2, "patch_size": 8}
    backbone |= {"num_attention_heads": 2, "image_size": 64, "out_indices": [1, 2]}
    config = DepthAnythingConfig(
        backbone_config=backbone | {"reshape_hidden_states": False},
        patch_size=8,
        reassemble_hidden_size=64,
        reassemble_factors=[2, 1],
        neck_hidden_sizes=[16, 32],
        fusion_hidden_size=32,
    )
    return DepthAnythingForDepthEstimation(config), lambda m, x: m(x).predicted_depth


def _qwen_vl(forward):
    from transformers import Qwen2VLConfig, Qwen2VLForConditionalGeneration

    vision = {"depth": 2, "embed_dim": 64, "hidden_size": 64, "num_heads": 2, "patch_size": 4}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = _TEXT | {"rope_parameters": rope, "use_cache": False}
    config = Qwen2VLConfig(vision_config=vision, text_config=text, image_token_id=1)
    return Qwen2VLForConditionalGeneration(config), forward


def _vision_tower(model, patches, grid):
    """For one picture. The model's own forward turns the grid into numbers, which tracing fixes."""
    import torch
    from transformers.models.qwen2_vl.modeling_qwen2_vl import apply_rotary_pos_emb_vision

    tower, height, width = model.model.visual, grid[0, 1], grid[0, 2]
    rows, columns = torch.arange(height)[:, None], torch.arange(width)[None]
    cells = torch.stack([rows.expand(-1, width), columns.expand(height, -1)], -1)
    positions = cells.reshape(height // 2, 2, width // 2, 2, 2).transpose(1, 2).reshape(-1, 2)
    x = tower.patch_embed(patches)
    angles = tower.rotary_emb(x, positions)
    for block in tower.blocks:
        q, k, v = block.attn.qkv(block.norm1(x)).reshape(-1, 3, 2, 32).unbind(1)
        by_head = (
            e.transpose(0, 1)[None] for e in (*apply_rotary_pos_emb_vision(q, k, *angles), v)
        )
        mixed = torch.nn.functional.scaled_dot_product_attention(*by_head)
        x = x + block.attn.proj(mixed[0].transpose(0, 1).reshape(-1, 64))
        x = x + block.mlp(block.norm2(x))
    return tower.merger(x)


def _merged_embeddings(model, ids, features):
    text = model.get_input_embeddings()(ids)
    return text.masked_scatter((ids == model.config.image_token_id)[..., None], features)


def _language_model(model, embeddings, positions):
    states = model.model.language_model(inputs_embeds=embeddings, position_ids=positions)
    return model.lm_head(states[0])


def _causal(name, **sizes):
    import transformers

    config = getattr(transformers, f"{name}Config")(**_TEXT | sizes, use_cache=False)
    options = {"experts_implementation": "batched_mm"} if "num_local_experts" in sizes else {}
    model = transformers.AutoModelForCausalLM.from_config(config, **options)
    return model, lambda m, ids: m(ids).logits


_LATENTS = {"latents": lambda n: (n, 4, 16, 16)}
_FAMILIES = {
    "unet": Family(
        _unet,
        _LATENTS | {"timestep": lambda n: np.full(n, 500, "f"), "text": _PROMPT["text"]},
        recipe="unet",
    ),
    "vae": Family(_vae, _LATENTS, recipe="vae"),
    "sd3": Family(_sd3, _LATENTS | _PROMPT, recipe="mmdit"),
    "flux": Family(
        _flux,
        {"latents": lambda n: (n, 16, 16)}
        | _PROMPT
        | {
            "image_ids": lambda _: np.indices((1, 4, 4), "f").reshape(3, -1).T.copy(),
            "text_ids": lambda _: np.zeros((7, 3), "f"),
        },
        recipe="mmdit",
        dynamo=True,
    ),
    "sam2": Family(
        _sam2,
        {
            "pixel_values": lambda _: (1, 3, 128, 128),
            "points": lambda n: np.linspace(9, 99, 2 * n, dtype="f").reshape(1, 1, n, 2),
            "labels": lambda n: np.ones((1, 1, n), int),
        },
        recipe="sam2",
    ),
    "rt-detr-v2": Family(_rt_detr, _PICTURES),
    "depth-anything": Family(_depth, _PICTURES, recipe="vit"),
    "qwen-vl-vision": Family(
        partial(_qwen_vl, _vision_tower),
        {"patches": lambda n: (n[0] * n[1], 96), "grid": lambda n: np.array([[1, *n]])},
        sizes=((2, 4), (6, 4), (4, 10), (8, 8)),
        is_sampled=True,
    ),
    "qwen-vl-embedding": Family(
        partial(_qwen_vl, _merged_embeddings),
        {"ids": lambda n: np.array([[5, *[1] * n, 7, 9]]), "features": lambda n: (n, 64)},
        sizes=(1, 6, 16),
    ),
    "qwen-vl-decoder": Family(
        partial(_qwen_vl, _language_model),
        {
            "embeddings": lambda n: (1, n, 64),
            "positions": lambda n: np.arange(n) // np.reshape([4, 2, 1], (3, 1, 1)),
        },
        sizes=(2, 16, 64),
        dynamo=True,
    ),
    "mamba": Family(partial(_causal, "Mamba"), {"input_ids": lambda n: (n, 8)}, dynamo=True),
    "mixtral": Family(
        partial(_causal, "Mixtral", num_local_experts=4),
        {"input_ids": lambda n: (1, n)},
        sizes=(2, 8, 32),
        dynamo=True,
    ),
}
FAMILIES = {n: model for name, each in _FAMILIES.items() for n, model in each.models(name).items()}

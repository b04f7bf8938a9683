"""Real architectures as ONNX files, from torch's two exporters.

The benchmark's are full size, with trained weights where those load by name. The tests' have the
same code with fewer and narrower layers, and generated weights.
"""

import contextlib
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


@dataclass
class Specimen:
    model: nn.Module
    inputs: dict[str, Tensor]
    dynamic: dict[int, str] = field(default_factory=dict)  # the axes that all inputs have free


class _Outputs(nn.Module):
    """One of transformers' models with positional inputs, and only some of its outputs."""

    def __init__(self, model: nn.Module, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        result = self.model(**dict(zip(self.inputs, arguments, strict=True)))
        return tuple(getattr(result, name) for name in self.outputs)


def _image(height: int, width: int = 0, batch: int = 1) -> Tensor:
    return torch.randn(batch, 3, height, width or height)


def _settle_batch_norms(model: nn.Module, *inputs: Tensor) -> nn.Module:
    """Without real statistics, generated weights make activations vanish or explode."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = 1
    with torch.no_grad():
        model(*inputs)
    return model.eval()


def _transformer(kind: str, config: str, **settings: Any) -> nn.Module:
    import transformers

    model: nn.Module = getattr(transformers, kind)(getattr(transformers, config)(**settings))
    return model.eval()


_SMALL = {
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "intermediate_size": 80,
    "initializer_range": 0.1,
}
_HIDDEN = ["last_hidden_state"]
_BOXES = ["logits", "pred_boxes"]


def _text(kind: str, config: str, outputs: list[str], **settings: Any) -> Specimen:
    model = _transformer(kind, config, vocab_size=200, **_SMALL, **settings)
    mask = (torch.arange(11) < torch.tensor([[11], [4], [7]])).long()
    inputs = {"input_ids": torch.where(mask > 0, torch.randint(3, 200, mask.shape), 1)}
    inputs["attention_mask"] = mask
    return Specimen(_Outputs(model, list(inputs), outputs), inputs, {0: "batch", 1: "tokens"})


def _vision(kind: str, config: str, size: int, **settings: Any) -> Specimen:
    model = _Outputs(_transformer(kind, config, **settings), ["pixel_values"], _HIDDEN)
    return Specimen(model, {"pixel_values": _image(size, batch=2)}, {0: "batch"})


def _whisper() -> Specimen:
    sizes = {"d_model": 48, "encoder_layers": 2, "decoder_layers": 1, "max_source_positions": 50}
    heads = {"encoder_attention_heads": 3, "decoder_attention_heads": 3, "encoder_ffn_dim": 80}
    whole: Any = _transformer("WhisperModel", "WhisperConfig", init_std=0.1, **sizes, **heads)
    inputs = {"input_features": torch.randn(2, 80, 100)}
    return Specimen(_Outputs(whole.encoder, list(inputs), _HIDDEN), inputs, {0: "batch"})


def _timm(name: str, size: int, trained: bool = False, **settings: Any) -> Specimen:
    import timm

    model = timm.create_model(name, pretrained=trained, **settings).eval()
    if trained:
        return Specimen(model, {"x": _image(size)})
    x = _image(size, batch=2)
    return Specimen(_settle_batch_norms(model, _image(size, batch=8)), {"x": x}, {0: "batch"})


class _UNet(nn.Module):
    """With both usual ways up: a transposed convolution, and bilinear resizing."""

    def __init__(self) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Module:
            conv = partial(nn.Conv2d, kernel_size=3, padding=1)
            first = conv(inputs, outputs), nn.BatchNorm2d(outputs), nn.ReLU()
            return nn.Sequential(
                *first, conv(outputs, outputs), nn.GroupNorm(4, outputs), nn.SiLU()
            )

        self.down = nn.ModuleList([block(3, 16), block(16, 32), block(32, 64)])
        self.widen = nn.ModuleList(
            [nn.ConvTranspose2d(64, 32, 2, 2), nn.Upsample(scale_factor=2, mode="bilinear")]
        )
        self.up = nn.ModuleList([block(64, 32), block(48, 16)])
        self.head = nn.Conv2d(16, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for down in self.down:
            skips.append(x := down(nn.functional.max_pool2d(x, 2) if skips else x))
        for widen, up, skip in zip(self.widen, self.up, skips[-2::-1], strict=True):
            x = up(torch.cat([skip, widen(x)], 1))
        result: Tensor = self.head(x)
        return result


def _unet() -> Specimen:
    x = _image(40, 56, batch=2)
    return Specimen(_settle_batch_norms(_UNet(), x), {"x": x}, {0: "batch"})


def _detector(kind: str, config: str, size: int, **settings: Any) -> Specimen:
    model = _transformer(kind, config, **settings)
    for name, parameter in model.named_parameters():
        # These start at zero, which would make every query alike.
        if parameter.ndim == 2 and not parameter.any() and "embedding" not in name:
            nn.init.normal_(parameter, std=0.02)
    wrapped = _Outputs(model, ["pixel_values"], _BOXES)
    _settle_batch_norms(wrapped, _image(min(size, 256), batch=2))
    return Specimen(wrapped, {"pixel_values": _image(size)})


def _small_detector(kind: str, config: str, backbone: str, stages: int, **more: Any) -> Specimen:
    import transformers

    backbone_config = getattr(transformers, backbone)(
        embedding_size=16,
        hidden_sizes=[16, 32, 48, 64],
        depths=[1] * 4,
        out_indices=list(range(5 - stages, 5)),
    )
    sizes = {"d_model": 64, "encoder_ffn_dim": 80, "decoder_ffn_dim": 80, "num_queries": 12}
    sizes |= {"encoder_layers": 1, "decoder_layers": 2, "num_labels": 5}
    return _detector(kind, config, 128, backbone_config=backbone_config, **sizes, **more)


def _deformable(index: int, height: int = 0, width: int = 0) -> Specimen:
    from bench.deform_networks import NETWORKS, build

    model, x = build(list(NETWORKS)[index])
    return Specimen(model, {"x": x[..., : height or None, : width or None].contiguous()})


def _trained(kind: str, name: str, outputs: list[str], size: int = 224) -> Specimen:
    import transformers

    model = getattr(transformers, kind).from_pretrained(name).eval()
    return Specimen(_Outputs(model, ["pixel_values"], outputs), {"pixel_values": _image(size)})


def _language_model(kind: str, name: str) -> Specimen:
    import transformers

    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()
    model.config.use_cache = False
    inputs = {"input_ids": torch.randint(1000, 20000, (2, 16))}
    inputs["attention_mask"] = torch.ones(2, 16, dtype=torch.long)
    return Specimen(_Outputs(model, list(inputs), ["logits"]), inputs, {0: "batch", 1: "tokens"})


_RT_DETR = "RTDetrForObjectDetection", "RTDetrConfig"

FULL_SIZE: dict[str, Callable[[], Specimen]] = {
    "resnet50": partial(_timm, "resnet50.a1_in1k", 224, trained=True),
    "mobilenetv3": partial(_timm, "mobilenetv3_large_100.ra_in1k", 224, trained=True),
    "dinov2": partial(_trained, "AutoModel", "facebook/dinov2-small", _HIDDEN),
    "resnet50_dcn": partial(_deformable, 0, 384, 512),
    "rt_detr": partial(_detector, *_RT_DETR, 640),
    "resnet50_dcn_large": partial(_deformable, 0),
    "birefnet_decoder": partial(_deformable, 1),
}

# More trained networks, on which int8's accuracy is measured.
TRAINED: dict[str, Callable[[], Specimen]] = {
    "resnet18": partial(_timm, "resnet18.a1_in1k", 224, trained=True),
    "mobilenetv2": partial(_timm, "mobilenetv2_100.ra_in1k", 224, trained=True),
    "efficientnet_b0": partial(_timm, "efficientnet_b0.ra_in1k", 224, trained=True),
    "convnext_tiny": partial(_timm, "convnext_tiny.in12k_ft_in1k", 224, trained=True),
    "vit_b": partial(
        _trained, "AutoModelForImageClassification", "google/vit-base-patch16-224", ["logits"]
    ),
    "detr": partial(
        _trained, "AutoModelForObjectDetection", "facebook/detr-resnet-50", _BOXES, 384
    ),
    "roberta": partial(_language_model, "AutoModelForMaskedLM", "FacebookAI/roberta-base"),
    "bert": partial(_language_model, "AutoModelForMaskedLM", "google-bert/bert-base-uncased"),
    "gpt2": partial(_language_model, "AutoModelForCausalLM", "openai-community/gpt2"),
    "smollm2": partial(_language_model, "AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M"),
}

SMALL: dict[str, Callable[[], Specimen]] = {
    "bert": partial(_text, "BertModel", "BertConfig", [*_HIDDEN, "pooler_output"]),
    "roberta": partial(_text, "RobertaModel", "RobertaConfig", _HIDDEN),
    "reranker": partial(
        _text, "BertForSequenceClassification", "BertConfig", ["logits"], num_labels=1
    ),
    "whisper_encoder": _whisper,
    "vit": partial(_vision, "ViTModel", "ViTConfig", 48, image_size=48, patch_size=8, **_SMALL),
    "dinov2": partial(_vision, "Dinov2Model", "Dinov2Config", 56, image_size=56, **_SMALL),
    "swin": partial(
        _vision,
        "SwinModel",
        "SwinConfig",
        64,
        image_size=64,
        embed_dim=24,
        depths=[2, 1],
        num_heads=[2, 3],
        window_size=4,
    ),
    "resnet": partial(_timm, "resnet14t", 64),
    "mobilenetv3": partial(_timm, "mobilenetv3_small_050", 64),
    "efficientnet": partial(_timm, "test_efficientnet", 64),
    "convnext": partial(_timm, "test_convnext", 64, ls_init_value=0.5),
    "unet": _unet,
    "detr": partial(_small_detector, "DetrForObjectDetection", "DetrConfig", "ResNetConfig", 1),
    "rt_detr": partial(
        _small_detector,
        *_RT_DETR,
        "RTDetrResNetConfig",
        3,
        encoder_hidden_dim=64,
        encoder_in_channels=[32, 48, 64],
        decoder_in_channels=[64] * 3,
    ),
    "deformable_detr": partial(
        _small_detector,
        "DeformableDetrForObjectDetection",
        "DeformableDetrConfig",
        "ResNetConfig",
        3,
    ),
    "resnet50_dcn": partial(_deformable, 0, 64, 96),
    "birefnet_decoder": partial(_deformable, 1, 4, 4),
}


def export(make: Callable[[], Specimen], path: Path, dynamo: bool) -> None:
    """Writes the file, and its example's inputs beside it as .npz."""
    import bevel.torch

    torch.manual_seed(0)
    specimen = make()
    inputs, free = specimen.inputs, specimen.dynamic
    options: dict[str, Any] = {"input_names": list(inputs), "dynamo": dynamo, "verbose": False}
    if free and dynamo:
        shapes = tuple(dict(free) for _ in inputs)
        options["dynamic_shapes"] = (shapes,) if isinstance(specimen.model, _Outputs) else shapes
    elif free:
        options["dynamic_axes"] = dict.fromkeys(inputs, free)
    with warnings.catch_warnings(), torch.no_grad(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        bevel.torch.export_onnx(
            specimen.model.eval(), tuple(inputs.values()), path, opset_version=20, **options
        )
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in inputs.items()}
    np.savez(path.with_suffix(".npz"), **arrays)

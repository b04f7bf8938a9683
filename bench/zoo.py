"""Real architectures as ONNX files, from torch's two exporters.

The benchmark's are full size, with trained weights where those load by name. The tests' have the
same code with fewer and narrower layers, and generated weights.
"""

import contextlib
import io
import re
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
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            module.train().momentum = 1
    with torch.no_grad():
        model(*inputs)
    return model.eval()


def _fill_zero_matrices(model: nn.Module) -> None:
    """Heads and offsets that start at zero would make every result alike."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2 and not parameter.any() and "embedding" not in name:
            nn.init.normal_(parameter, std=0.02)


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
    _fill_zero_matrices(model)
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


class _Last(nn.Module):
    """The last of a model's list of refinements, or the only entry of its dictionary."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *arguments: Tensor) -> Tensor:
        result = self.model(*arguments)
        last: Tensor = [*(result.values() if isinstance(result, dict) else result)][-1]
        return last


def _generated(library: str, name: str, *shapes: tuple[int, ...], **settings: Any) -> Specimen:
    """One of timm's or torchvision's models, for one sample of each of these shapes."""
    import timm
    import torchvision

    create = timm.create_model if library == "timm" else torchvision.models.get_model
    model, shapes = create(name, **settings).eval(), shapes or ((3, 224, 224),)
    if library == "torchvision" and re.search("segmentation|optical_flow", model.__module__):
        model = _Last(model)
    _fill_zero_matrices(model)
    _settle_batch_norms(model, *(torch.randn(2, *shape) for shape in shapes))
    return Specimen(model, {f"x{i}": torch.randn(1, *shape) for i, shape in enumerate(shapes)})


def _generated_transformer(
    kind: str, config: str, output: str, shape: tuple[int, ...], **settings: Any
) -> Specimen:
    """For images, sound or, with a shape of two axes, tokens."""
    model: Any = _transformer(kind, config, **settings)
    model.config.use_cache = False
    inputs = {model.main_input_name: torch.randn(shape)}
    if "input_ids" in inputs:
        inputs["input_ids"] = torch.randint(10, 1000, shape)
        inputs["attention_mask"] = torch.ones(shape, dtype=torch.long)
    return Specimen(_Outputs(model, list(inputs), [output]), inputs)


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

_torchvision, _of_timm = partial(_generated, "torchvision"), partial(_generated, "timm")


def _encoder(family: str, shape: tuple[int, ...], **settings: Any) -> Callable[[], Specimen]:
    kind, config = f"{family}Model", f"{family.removesuffix('Encoder')}Config"
    return partial(_generated_transformer, kind, config, _HIDDEN[0], shape, **settings)


# As unlike each other as could be found, with generated weights.
ASSORTED: dict[str, Callable[[], Specimen]] = {
    "DenseNet-121": partial(_torchvision, "densenet121"),
    "ShuffleNetV2": partial(_torchvision, "shufflenet_v2_x1_0"),
    "Inception-v3": partial(
        _torchvision, "inception_v3", (3, 299, 299), aux_logits=False, init_weights=False
    ),
    "SqueezeNet-1.1": partial(_torchvision, "squeezenet1_1"),
    "DeepLabV3-MobileNet": partial(
        _torchvision, "deeplabv3_mobilenet_v3_large", (3, 384, 384), weights_backbone=None
    ),
    "R3D-18": partial(_torchvision, "r3d_18", (3, 8, 112, 112)),
    "RAFT-small": partial(_torchvision, "raft_small", (3, 128, 192), (3, 128, 192)),
    "RegNetY-1.6GF": partial(_of_timm, "regnety_016", zero_init_last=False),
    "ResNeXt-50": partial(_of_timm, "resnext50_32x4d", zero_init_last=False),
    "GhostNet": partial(_of_timm, "ghostnet_100"),
    "MobileViT-XS": partial(_of_timm, "mobilevit_xs", (3, 256, 256)),
    "LeViT-128": partial(_of_timm, "levit_128"),
    "HRNet-W18-small": partial(_of_timm, "hrnet_w18_small_v2"),
    "MLP-Mixer-S": partial(_of_timm, "mixer_s16_224"),
    "MaxViT-nano": partial(_of_timm, "maxvit_nano_rw_256", (3, 256, 256)),
    "SegFormer-B0": partial(
        _generated_transformer,
        "SegformerForSemanticSegmentation",
        "SegformerConfig",
        "logits",
        (1, 3, 384, 384),
    ),
    "wav2vec2-base": _encoder("Wav2Vec2", (1, 32000), num_hidden_layers=6),
    "T5-small-encoder": _encoder("T5Encoder", (1, 128)),
    "DeBERTa-v3-xsmall": _encoder(
        "DebertaV2",
        (1, 128),
        vocab_size=8000,
        hidden_size=384,
        num_hidden_layers=12,
        num_attention_heads=6,
        intermediate_size=1536,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        norm_rel_ebd="layer_norm",
        position_biased_input=False,
    ),
    "ModernBERT": _encoder("ModernBert", (1, 256), num_hidden_layers=6),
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

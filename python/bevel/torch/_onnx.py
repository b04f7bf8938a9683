"""Maps torchvision's deformable convolution to ONNX's DeformConv."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch

_FIRST_OPSET = 19


def _attributes(settings: Sequence[Any]) -> dict[str, Any]:
    return {
        "strides": list(settings[0:2]),
        "pads": list(settings[2:4]) * 2,
        "dilations": list(settings[4:6]),
        "group": settings[6],
        "offset_group": settings[7],
    }


def _translation(opset: int) -> Any:
    operators = getattr(importlib.import_module("onnxscript"), f"opset{opset}")

    # The exporter matches arguments by this signature, so each is spelled out.
    def deform_conv2d(
        input: Any,
        weight: Any,
        offset: Any,
        mask: Any,
        bias: Any,
        stride_h: int,
        stride_w: int,
        pad_h: int,
        pad_w: int,
        dilation_h: int,
        dilation_w: int,
        groups: int,
        offset_groups: int,
        use_mask: bool,
    ) -> Any:
        settings = stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, groups, offset_groups
        return operators.DeformConv(
            input, weight, offset, bias, mask if use_mask else None, **_attributes(settings)
        )

    return deform_conv2d


def _symbolic(
    graph: Any, input: Any, weight: Any, offset: Any, mask: Any, bias: Any, *settings: Any
) -> Any:
    *numbers, use_mask = (int(value.node().t("value")) for value in settings)
    attributes = {f"{name}_i": value for name, value in _attributes(numbers).items()}
    return graph.op("DeformConv", input, weight, offset, bias, *[mask] * use_mask, **attributes)


def export_onnx(
    model: torch.nn.Module, args: tuple[Any, ...], f: Any = None, **options: Any
) -> Any:
    """``torch.onnx.export``, with each ``deform_conv2d`` as one ``DeformConv`` node.

    It works with either of torch's exporters. ``opset_version`` is 19 unless a later one is given.
    """
    importlib.import_module("torchvision")
    opset = options["opset_version"] = options.get("opset_version") or _FIRST_OPSET
    if opset < _FIRST_OPSET:
        raise ValueError(f"opset_version is {opset}, but DeformConv needs {_FIRST_OPSET} or later")
    if options.get("dynamo", True):
        ours = {torch.ops.torchvision.deform_conv2d.default: _translation(opset)}
        options["custom_translation_table"] = ours | (options.get("custom_translation_table") or {})
    else:
        exporter: Any = torch.onnx  # which does not declare this function
        exporter.register_custom_op_symbolic("torchvision::deform_conv2d", _symbolic, _FIRST_OPSET)
    return torch.onnx.export(model, args, f, **options)

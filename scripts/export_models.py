"""Exports the networks that the benchmark and the model check use, as ONNX files.

    python scripts/export_models.py [OPTION ...] [NAME[@8x3x97x131] ...]

Needs the `export` extra. The six classifiers get their pretrained weights from huggingface.co,
unless --random-weights is given; the other networks always get seeded random weights. A name may be any of timm's.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import networks
import timm
import torch
import torchvision
from torch import nn

CLASSIFIERS = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "mobilenetv3": "mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
    "convnext_tiny": "convnext_tiny.fb_in1k",
}


Network = tuple[Callable[[], nn.Module], tuple[int, ...]]  # its constructor, and the shape of one input


def _image(size: int) -> tuple[int, ...]:
    return 3, size, size


def _from_timm(name: str) -> Network:
    return partial(timm.create_model, name), timm.get_pretrained_cfg(name).input_size


def _segmentation(name: str, size: int) -> Network:
    make = getattr(torchvision.models.segmentation, name)
    return lambda: networks.Outputs(make(weights_backbone=None), "out"), _image(size)


OTHERS: dict[str, Network] = {
    "fcn_resnet50": _segmentation("fcn_resnet50", 224),
    "ssdlite": (networks.SsdHeads, _image(320)),
    "unet": (networks.UNet, _image(256)),
    "detector": (networks.Detector, _image(320)),
    "resnext50": (torchvision.models.resnext50_32x4d, _image(224)),
}
ON_REQUEST: dict[str, Network] = {
    "densenet121": (torchvision.models.densenet121, _image(224)),
    "shufflenet_v2": (torchvision.models.shufflenet_v2_x1_0, _image(224)),
    "squeezenet": (torchvision.models.squeezenet1_1, _image(224)),
    "vit_small": _from_timm("vit_small_patch16_224"),
    "swin_tiny": _from_timm("swin_tiny_patch4_window7_224"),
    "crnn": (networks.Crnn, (3, 32, 320)),
    "style_transfer": (networks.StyleTransfer, _image(224)),
    "lraspp": _segmentation("lraspp_mobilenet_v3_large", 320),
    "deeplabv3": _segmentation("deeplabv3_mobilenet_v3_large", 320),
    **{
        name: (getattr(torchvision.models.video, name), (3, 8, 112, 112))
        for name in ("r3d_18", "mc3_18", "r2plus1d_18")
    },
    "s3d": (torchvision.models.video.s3d, (3, 16, 224, 224)),
    "raft_small": (networks.OpticalFlow, (6, 128, 192)),
    "whisper_encoder": (networks.whisper_encoder, (80, 3000)),
    "detr": (networks.detr, _image(384)),
    "detector_nms": (networks.DetectorWithNms, _image(320)),
    "ssdlite_whole": (partial(networks.Detections, "ssdlite320_mobilenet_v3_large", score_thresh=0.02), _image(320)),
    "fasterrcnn": (
        partial(networks.Detections, "fasterrcnn_mobilenet_v3_large_320_fpn", box_score_thresh=0.015),
        _image(320),
    ),
}


def randomise(network: nn.Module, shape: tuple[int, ...]) -> None:
    """Makes every layer matter: fresh networks zero some scales, and their activations fade with depth."""
    for name, parameter in network.named_parameters():
        if parameter.ndim == 1:
            # Biases around 0 make a deep network chaotic: any two float32 engines then differ by 1e-4.
            nn.init.uniform_(parameter, *((0.1, 0.5) if name.endswith("bias") else (0.3, 0.7)))
        elif not parameter.any():
            nn.init.normal_(parameter, std=0.02)
    norms = [x for x in network.modules() if isinstance(x, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d)]
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        with torch.no_grad():
            network.train()(torch.randn(8 if len(shape) == 3 else 2, *shape))


def make_network(name: str, pretrained: bool) -> tuple[nn.Module, tuple[int, ...]]:
    """The network, ready for inference, and the usual shape of one input."""
    torch.manual_seed(0)
    if name in CLASSIFIERS:
        network, shape = timm.create_model(CLASSIFIERS[name], pretrained=pretrained), _image(224)
    else:
        make, shape = (OTHERS | ON_REQUEST).get(name) or _from_timm(name)
        network, pretrained = make(), False
    if not pretrained:
        randomise(network, shape)
    return network.eval(), shape


def export(request: str, folder: Path, pretrained: bool, free: bool = False, torchscript: bool = False) -> Path:
    name, _, sizes = request.partition("@")
    network, shape = make_network(name, pretrained)
    example = torch.randn([int(part) for part in sizes.split("x")] if sizes else [1, *shape])
    path = folder / f"{request}.onnx"
    axes = {0: "batch"} if name == "vit_small" else {0: "batch", 2: "height", 3: "width"}
    if isinstance(network, networks.Detections | networks.DetectorWithNms):
        del axes[0]
    elif free and len(example) == 1:
        example = example.repeat(2, 1, 1, 1)  # torch.export would take a size of 1 for a constant
    settings = {"dynamic_axes": {"input": axes}} if torchscript else {"dynamic_shapes": (axes,)}
    torch.onnx.export(
        network,
        (example,),
        path,
        input_names=["input"],
        dynamo=not torchscript,
        external_data=False,
        verbose=False,
        **(settings if free else {}),
    )
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join([*CLASSIFIERS, *OTHERS])}")
    parser.add_argument("--folder", type=Path, default=Path("models"))
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--free", action="store_true", help="leave the batch, height and width free where they can be")
    parser.add_argument("--torchscript", action="store_true", help="use the older exporter, as whole detectors need")
    arguments = parser.parse_args()
    known = {*CLASSIFIERS, *OTHERS, *ON_REQUEST, *timm.list_models()}
    if unknown := {name.partition("@")[0] for name in arguments.names} - known:
        parser.error(f"unknown networks: {', '.join(sorted(unknown))}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or [*CLASSIFIERS, *OTHERS]:
        print(export(name, arguments.folder, not arguments.random_weights, arguments.free, arguments.torchscript))


if __name__ == "__main__":
    main()

"""Exports the networks that the benchmark and the model check use, as ONNX files.

    python scripts/export_models.py [OPTION ...] [NAME[@8x3x97x131] ...]

Needs the `export` extra. The timm classifiers get their pretrained weights from huggingface.co,
unless --random-weights is given; the other networks always get seeded random weights.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import timm
import torch
import torchvision
from torch import Tensor, nn

CLASSIFIERS = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "mobilenetv3": "mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
    "convnext_tiny": "convnext_tiny.fb_in1k",
}


def conv_block(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, activation: type[nn.Module] = nn.SiLU
) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class UNet(nn.Module):
    """Four levels down by max pooling, and up again by transposed convs."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        widths = [width << level for level in range(5)]
        self.down = nn.ModuleList(self.level(a, b) for a, b in zip([3, *widths], widths, strict=False))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.up = nn.ModuleList(self.level(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(width, 2, 1)

    @staticmethod
    def level(inputs: int, outputs: int) -> nn.Sequential:
        return nn.Sequential(*(conv_block(n, outputs, 3, activation=nn.ReLU) for n in (inputs, outputs)))

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for level in self.down[1:]:
            skips.append(level(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, level in zip(self.grow, self.up, strict=True):
            x = level(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


class SplitBlock(nn.Module):
    """Splits the channels in two, refines one half again and again, and joins every stage."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, residual: bool = False) -> None:
        super().__init__()
        half = outputs // 2
        self.residual = residual
        self.enter = conv_block(inputs, outputs)
        self.stages = nn.ModuleList(
            nn.Sequential(conv_block(half, half, 3), conv_block(half, half, 3)) for _ in range(depth)
        )
        self.leave = conv_block((2 + depth) * half, outputs)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.enter(x).chunk(2, 1))
        for stage in self.stages:
            parts.append(parts[-1] + stage(parts[-1]) if self.residual else stage(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class Detector(nn.Module):
    """The shape of YOLOv8n: a backbone of split blocks, a pooling pyramid, a two-way neck, three heads."""

    def __init__(self, classes: int = 80) -> None:
        super().__init__()
        self.stem = conv_block(3, 16, 3, 2)
        self.backbone = nn.ModuleList(
            nn.Sequential(conv_block(width // 2, width, 3, 2), SplitBlock(width, width, depth, residual=True))
            for width, depth in [(32, 1), (64, 2), (128, 2), (256, 1)]
        )
        self.before_pools, self.after_pools = conv_block(256, 128), conv_block(512, 256)
        self.top_down = nn.ModuleList([SplitBlock(384, 128), SplitBlock(192, 64)])
        self.shrink = nn.ModuleList([conv_block(64, 64, 3, 2), conv_block(128, 128, 3, 2)])
        self.bottom_up = nn.ModuleList([SplitBlock(192, 128), SplitBlock(384, 256)])
        self.boxes = nn.ModuleList(self.head(width, 64) for width in (64, 128, 256))
        self.scores = nn.ModuleList(self.head(width, classes) for width in (64, 128, 256))

    @staticmethod
    def head(inputs: int, outputs: int) -> nn.Sequential:
        return nn.Sequential(
            conv_block(inputs, outputs, 3), conv_block(outputs, outputs, 3), nn.Conv2d(outputs, outputs, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        features = [self.stem(x)]
        for stage in self.backbone:
            features.append(stage(features[-1]))
        pyramid = [self.before_pools(features.pop())]
        for _ in range(3):
            pyramid.append(nn.functional.max_pool2d(pyramid[-1], 5, 1, 2))
        coarse = [self.after_pools(torch.cat(pyramid, 1))]
        for block in self.top_down:
            grown = nn.functional.interpolate(coarse[-1], scale_factor=2)
            coarse.append(block(torch.cat([grown, features.pop()], 1)))
        levels = [coarse.pop()]
        for shrink, block in zip(self.shrink, self.bottom_up, strict=True):
            levels.append(block(torch.cat([shrink(levels[-1]), coarse.pop()], 1)))
        heads = zip(levels, self.boxes, self.scores, strict=True)
        return torch.cat([torch.cat([boxes(x), scores(x)], 1).flatten(2) for x, boxes, scores in heads], 2)


class SsdHeads(nn.Module):
    """SSDLite up to its box and class logits, without the non-maximum suppression."""

    def __init__(self) -> None:
        super().__init__()
        self.ssd = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.ssd.head(list(self.ssd.backbone(x).values())).values())


class DetectorWithNms(Detector):
    """Decodes the boxes of the first image, and keeps the best of each class. A row is a box, a score and a class."""

    def forward(self, x: Tensor) -> Tensor:
        rows = super().forward(x)[0].T
        scores, classes = rows[:, 64:].sigmoid().max(1)
        sides = rows[:, :64].unflatten(1, (4, 16)).softmax(2) @ torch.arange(16.0)
        centres = torch.stack([torch.arange(rows.shape[0]) % 40, torch.arange(rows.shape[0]) // 40], 1)
        boxes = torch.cat([centres - sides[:, :2], centres + sides[:, 2:]], 1)
        found = torch.cat([boxes, scores[:, None], classes[:, None].float()], 1)[scores > 0.8]
        return found[torchvision.ops.nms(found[:, :4] + 1000 * found[:, 5:], found[:, 4], 0.45)[:300]]


class Detections(nn.Module):
    """One of torchvision's detectors, whole: the boxes, scores and labels of the first image."""

    def __init__(self, name: str, **settings: float) -> None:
        super().__init__()
        self.model = getattr(torchvision.models.detection, name)(weights_backbone=None, **settings)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        if self.training:  # only the batch norms' statistics are wanted
            return tuple(self.model.backbone(self.model.transform.normalize(x)).values())
        (found,) = self.model([x[0]])
        return found["boxes"], found["scores"], found["labels"]


# Name: (constructor, input height and width).
OTHERS: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "fcn_resnet50": (lambda: torchvision.models.segmentation.fcn_resnet50(weights_backbone=None), 224),
    "ssdlite": (SsdHeads, 320),
    "unet": (UNet, 256),
    "detector": (Detector, 320),
    "resnext50": (torchvision.models.resnext50_32x4d, 224),
}
ON_REQUEST: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "densenet121": (torchvision.models.densenet121, 224),
    "shufflenet_v2": (torchvision.models.shufflenet_v2_x1_0, 224),
    "vit_small": (lambda: timm.create_model("vit_small_patch16_224"), 224),
    "detector_nms": (DetectorWithNms, 320),
    "ssdlite_whole": (lambda: Detections("ssdlite320_mobilenet_v3_large", score_thresh=0.02), 320),
    "fasterrcnn": (lambda: Detections("fasterrcnn_mobilenet_v3_large_320_fpn", box_score_thresh=0.015), 320),
}


def randomise(network: nn.Module, size: int) -> None:
    """Makes every layer matter: fresh networks zero some scales, and their activations fade with depth."""
    for name, parameter in network.named_parameters():
        if parameter.ndim == 1:
            # Biases around 0 make a deep network chaotic: any two float32 engines then differ by 1e-4.
            nn.init.uniform_(parameter, *((0.1, 0.5) if name.endswith("bias") else (0.3, 0.7)))
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        network.train()(torch.randn(8, 3, size, size))


def make_network(name: str, pretrained: bool) -> tuple[nn.Module, int]:
    """The network, ready for inference, and its usual input height and width."""
    torch.manual_seed(0)
    if name in CLASSIFIERS:
        network, size = timm.create_model(CLASSIFIERS[name], pretrained=pretrained), 224
    else:
        make, size = (OTHERS | ON_REQUEST)[name]
        network, pretrained = make(), False
    if not pretrained:
        randomise(network, size)
    return network.eval(), size


def export(request: str, folder: Path, pretrained: bool, free: bool = False, torchscript: bool = False) -> Path:
    name, _, sizes = request.partition("@")
    network, size = make_network(name, pretrained)
    example = torch.randn([int(part) for part in sizes.split("x")] if sizes else [1, 3, size, size])
    path = folder / f"{request}.onnx"
    axes = {0: "batch"} if name == "vit_small" else {0: "batch", 2: "height", 3: "width"}
    if isinstance(network, Detections | DetectorWithNms):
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
    if unknown := {name.partition("@")[0] for name in arguments.names} - {*CLASSIFIERS, *OTHERS, *ON_REQUEST}:
        parser.error(f"unknown networks: {', '.join(sorted(unknown))}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or [*CLASSIFIERS, *OTHERS]:
        print(export(name, arguments.folder, not arguments.random_weights, arguments.free, arguments.torchscript))


if __name__ == "__main__":
    main()

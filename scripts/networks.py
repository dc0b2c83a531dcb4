"""The networks that no library ships, and wrappers that give a library's network one input and plain outputs."""

import torch
import torchvision
from torch import Tensor, nn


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


class Crnn(nn.Module):
    """A text recogniser: convs that reduce the height to one pixel, and two bidirectional LSTM layers."""

    def __init__(self, hidden: int = 256, classes: int = 97) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        widths = [3, 64, 128, 256, 256, 512]
        for inputs, outputs, pool in zip(widths, widths[1:], [2, 2, (2, 1), (2, 1), (2, 1)], strict=False):
            layers += [conv_block(inputs, outputs, 3, activation=nn.ReLU), nn.MaxPool2d(pool)]
        self.convs, self.head = nn.Sequential(*layers), nn.Linear(2 * hidden, classes)
        self.lstm = nn.LSTM(widths[-1], hidden, num_layers=2, bidirectional=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(self.convs(x).squeeze(2).permute(2, 0, 1))[0])


class StyleTransfer(nn.Module):
    """The network of Johnson et al., with instance norm and reflect padding."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Sequential(self.layer(3, 32, 9), self.layer(32, 64, 3, 2), self.layer(64, 128, 3, 2))
        self.blocks = nn.ModuleList(
            nn.Sequential(self.layer(128, 128, 3), self.layer(128, 128, 3)[:3]) for _ in range(5)
        )
        grow = nn.Upsample(scale_factor=2)
        self.up = nn.Sequential(grow, self.layer(128, 64, 3), grow, self.layer(64, 32, 3), self.layer(32, 3, 9)[:2])

    @staticmethod
    def layer(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
        conv, norm = nn.Conv2d(inputs, outputs, kernel, stride), nn.InstanceNorm2d(outputs, affine=True)
        return nn.Sequential(nn.ReflectionPad2d(kernel // 2), conv, norm, nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        for block in self.blocks:
            x = x + block(x)
        return self.up(x)


class Outputs(nn.Module):
    """Keeps some entries of the mapping that a network returns."""

    def __init__(self, network: nn.Module, *names: str) -> None:
        super().__init__()
        self.network, self.names = network, names

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        results = self.network(x)
        return tuple(results[name] for name in self.names)


class OpticalFlow(nn.Module):
    """RAFT-small with four updates. The two frames are the channels of one input."""

    def __init__(self) -> None:
        super().__init__()
        self.raft = torchvision.models.optical_flow.raft_small()

    def forward(self, x: Tensor) -> Tensor:
        return self.raft(x[:, :3], x[:, 3:], num_flow_updates=4)[-1]


def whisper_encoder() -> nn.Module:
    import transformers

    return Outputs(transformers.WhisperModel(transformers.WhisperConfig()).encoder, "last_hidden_state")


def detr() -> nn.Module:
    import transformers

    backbone = transformers.ResNetConfig(out_features=["stage4"])
    network = transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=backbone, num_labels=91))
    return Outputs(network, "logits", "pred_boxes")

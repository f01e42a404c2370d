"""The networks that can be an encoder."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedsift.common.references import is_reference, resolve
from fedsift.errors import UserError
from fedsift.models.pretrained.vision import timm_name


class Classifier(nn.Module):
    """A body that makes `width` features, and the layer that turns them into logits."""

    def __init__(self, body: nn.Module, width: int, last: nn.Module) -> None:
        super().__init__()
        self.body = body
        self.width = width
        self.last = last

    def forward(self, inputs: Tensor) -> Tensor:
        return self.last(self.body(inputs))


def classifier(name: str, shape: tuple[int, ...], classes: int) -> Classifier:
    """Build a network for inputs of shape (channels, time), (channels, side, side) or (width,)."""
    if is_reference(name):
        module = resolve(name)(shape, classes)
        if not isinstance(module, nn.Module):
            raise UserError(f"'{name}' must return a torch.nn.Module.")
        return Classifier(module, classes, nn.Identity())
    body: nn.Module
    if name == "mlp":
        body, width = nn.Sequential(nn.Linear(shape[0], 64), nn.ReLU()), 64
    elif name == "mlp-bn":
        body, width = nn.Sequential(nn.Linear(shape[0], 64), nn.BatchNorm1d(64), nn.ReLU()), 64
    elif name in ("cnn", "cnn-bn"):
        body, width = _CNN(shape[0], batch_norm=name == "cnn-bn"), 48
    elif name == "lstm":
        body, width = _LastState(shape[0], 128), 128
    elif name == "resnet9":
        body, width = _resnet9(shape[0]), 512
    else:
        import timm

        body = timm.create_model(timm_name(name), num_classes=0, in_chans=shape[0])
        with torch.no_grad():
            width = body.eval()(torch.zeros(1, *shape)).shape[1]
    return Classifier(body, width, nn.Linear(width, classes))


class _CNN(nn.Module):
    """A convolutional network for signals, of about 14,000 weights.

    It normalises no sample on its own, since a level carries meaning. Each convolution is a linear
    layer on gathered windows. At this size, that trains much faster than `Conv1d`, or than
    unfolding the signal itself.
    """

    LAYERS = ((32, 8, 4), (48, 3, 2), (48, 3, 2))
    """Width, taps and stride."""

    def __init__(self, channels: int, batch_norm: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        self.norms = nn.ModuleList()
        for width, taps, _ in self.LAYERS:
            layer = nn.Linear(channels * taps, width)
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            self.layers.append(layer)
            self.norms.append(nn.BatchNorm1d(width) if batch_norm else nn.Identity())
            channels = width

    def forward(self, signals: Tensor) -> Tensor:
        steps = signals.transpose(1, 2)
        stages = zip(self.layers, self.norms, self.LAYERS, strict=True)
        for layer, norm, (_, taps, stride) in stages:
            if steps.shape[1] < taps:
                steps = nn.functional.pad(steps, (0, 0, 0, taps - steps.shape[1]))
            windows = torch.arange(steps.shape[1], device=steps.device).unfold(0, taps, stride)
            patches = steps.index_select(1, windows.flatten())
            steps = layer(patches.view(len(steps), len(windows), taps * steps.shape[2]))
            steps = norm(steps.flatten(0, 1)).view_as(steps).relu()
        return steps.mean(1)


class _LastState(nn.Module):
    """An LSTM whose features are its output at the last time step."""

    def __init__(self, channels: int, units: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(channels, units, batch_first=True)

    def forward(self, signals: Tensor) -> Tensor:
        return self.lstm(signals.transpose(1, 2))[0][:, -1]


class _Residual(nn.Module):
    def __init__(self, *blocks: nn.Module) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*blocks)

    def forward(self, images: Tensor) -> Tensor:
        return images + self.blocks(images)


class _GlobalMaximum(nn.Module):
    """Some versions of torch cannot export `nn.AdaptiveMaxPool2d`."""

    def forward(self, images: Tensor) -> Tensor:
        return images.flatten(2).max(dim=2).values


def _resnet9(channels: int) -> nn.Module:
    def block(inputs: int, outputs: int, pool: bool = False) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        pooling = [nn.MaxPool2d(2)] if pool else []
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), *pooling)

    return nn.Sequential(
        block(channels, 64),
        block(64, 128, pool=True),
        _Residual(block(128, 128), block(128, 128)),
        block(128, 256, pool=True),
        block(256, 512, pool=True),
        _Residual(block(512, 512), block(512, 512)),
        _GlobalMaximum(),
    )


class Joint(nn.Module):
    """A branch per modality, and one linear layer over their features or their decisions."""

    def __init__(self, branches: Sequence[Classifier], classes: int, decisions: bool) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)
        self._readers = [branch if decisions else branch.body for branch in branches]
        widths = [classes if decisions else branch.width for branch in branches]
        self.last = nn.Linear(sum(widths), classes)

    def forward(self, inputs: Sequence[Tensor], present: Tensor) -> Tensor:
        modalities = zip(self._readers, inputs, present.T, strict=True)
        outputs = [read(batch) * mask[:, None] for read, batch, mask in modalities]
        return self.last(torch.cat(outputs, 1))

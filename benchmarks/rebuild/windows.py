"""Solving a small site's sums for its windows.

The attacker fits both banks' class means and variances. The baseline is random windows with each
class's exact mean and covariance.
"""

import numpy as np
import torch
from torch import Tensor

from benchmarks.rebuild.solving import Equation, Nearness, nearness, solved
from fedsift.common.records import Array
from fedsift.models.bank import ConvolutionBank, bank_for
from fedsift.models.quantising import restored
from fedsift.models.wide_bank import WideBank, mirrored, wide_bank_for
from fedsift.privacy.small_cells import rotated
from fedsift.values import Contribution

_RAMP = 0.2
"""The wide bank's shares are nearly steps, so they are smoothed over this many deviations."""
_WIDE_WEIGHT = 0.3


def attack(
    windows: Array, labels: Array, sent: Contribution, starts: int = 2, steps: int = 300
) -> tuple[Nearness, Nearness]:
    """`windows` are (count, time, channels), standardised. `labels` are rows of the signature."""
    count, length, channels = windows.shape
    assert sent.signature and sent.scatter
    members = np.eye(len(sent.signature.classes), dtype="f4")[labels]
    averaging = members.T / members.sum(axis=0)[:, None]

    def misfit(features: Tensor, means: Array, squares: Array) -> Tensor:
        ours = torch.tensor(averaging) @ features
        spread = ((features - torch.tensor(members) @ ours).square().mean(dim=0) + 1e-8).sqrt()
        of_spread = spread - torch.tensor(np.sqrt(squares / count))
        return torch.cat([(ours - torch.tensor(means)).ravel(), of_spread])

    narrow = sent.signature.vectors, sent.scatter.diagonal
    equations: list[Equation] = [lambda guess: misfit(_narrow(bank_for(channels), guess), *narrow)]
    if sent.wide:
        bank = wide_bank_for(channels, length, sent.wide.width)
        wide = restored(sent.wide.means), np.exp(restored(sent.wide.log_squares)[:, 0])
        equations.append(lambda guess: _WIDE_WEIGHT * misfit(_wide(bank, guess), *wide))

    tries = []
    for seed in range(starts):
        guess = 0.1 * np.random.default_rng(seed).normal(size=windows.shape).astype("f4")
        for used in range(len(equations)):  # the narrow bank's are smooth, and find the way
            guess, loss = solved(guess, equations[: used + 1], steps)
        tries.append((loss, guess))
    best = min(tries, key=lambda attempt: attempt[0])[1]
    alike = windows.copy()
    for rows in members.T.astype(bool):
        alike[rows] = rotated(windows[rows], np.random.default_rng(0))
    return nearness(windows, best, labels), nearness(windows, alike, labels)


def _narrow(bank: ConvolutionBank, signals: Tensor) -> Tensor:
    pooled = []
    for dilation, kernels, biases in zip(bank.dilations, bank.kernels, bank.biases, strict=True):
        steps = np.arange(max(bank.shortest(dilation), signals.shape[1]))
        padded = signals[:, mirrored(steps, signals.shape[1])].transpose(1, 2)
        responses = torch.conv1d(padded, torch.tensor(kernels), dilation=dilation)
        pooled.append((responses + torch.tensor(biases)[:, None]).relu().mean(dim=2))
        pooled.append(((responses.var(dim=2, correction=0) + 1e-12).sqrt() + bank.floor).log())
    return torch.cat(pooled, dim=1)


def _wide(bank: WideBank, signals: Tensor) -> Tensor:
    length = signals.shape[1]
    sources = torch.cat([signals, signals.diff(dim=1, prepend=signals[:, :1])], dim=2)
    pooled = []
    for index, (dilation, stride) in enumerate(zip(bank.dilations, bank.strides, strict=True)):
        reach, steps = bank.reach(dilation), np.arange(0, length, stride)
        padded = sources[:, mirrored(np.arange(-reach, length + reach), length)].transpose(1, 2)
        kernels = torch.tensor(bank.kernels[index])
        responses = torch.conv1d(padded, kernels, stride=stride, dilation=dilation)
        deviation = (responses.var(dim=2, correction=0, keepdim=True) + 1e-12).sqrt() + bank.floor
        z = (responses - responses.mean(dim=2, keepdim=True)) / deviation

        biases = torch.tensor(bank.biases[index])[:, None]
        of_response, of_z = torch.tensor(bank.thresholds[index])[..., None]
        pooled += [(responses + biases).relu().mean(dim=2), deviation[..., 0].log(), z.amax(dim=2)]
        for above in (responses / deviation, (responses - of_response) / deviation, z - of_z):
            pooled.append(((above - bank.ramp / 2) / _RAMP + 0.5).clip(0, 1).mean(dim=2))
        for cycles in (1, 2):
            cosine = torch.tensor(np.cos(cycles * np.pi * (steps + 0.5) / length).astype("f4"))
            pooled.append((z.relu() * cosine).mean(dim=2))
    return torch.cat(pooled, dim=1)

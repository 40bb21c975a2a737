"""Log-mel features and SpecAugment."""

from functools import cache

import torch
from torch import Tensor

from surefoot.recipes.speech.settings import Augment

FRAMES_PER_SECOND = 100
_WINDOW_SECONDS = 0.025


def log_mel(wave: Tensor, rate: int, bins: int) -> Tensor:
    """Frames by bins, normalised over the recording, so its loudness makes no difference."""
    window, filters = _analysis(rate, bins)
    spectrum = torch.stft(
        wave / wave.abs().max().clamp(min=1e-9),
        n_fft=2 * (filters.shape[1] - 1),
        hop_length=rate // FRAMES_PER_SECOND,
        win_length=len(window),
        window=window,
        pad_mode="constant",  # the default, reflection, fails on a clip shorter than the window
        return_complex=True,
    )
    features = (filters @ spectrum.abs().square()).clamp(min=1e-6).log().T
    features = features - features.mean(dim=0)
    return features / features.std(correction=0).clamp(min=1e-3)


def frame_count(samples: int, rate: int) -> int:
    """The frames that `log_mel` makes of so many samples."""
    return 1 + samples // (rate // FRAMES_PER_SECOND)


def spec_augment(features: Tensor, augment: Augment) -> Tensor:
    """A copy with random bands of frequency and stretches of time set to the mean, zero."""
    features = features.clone()
    for dim, masks, share in (
        (0, augment.time_masks, augment.time_share),
        (1, augment.frequency_masks, augment.frequency_share),
    ):
        size = features.shape[dim]
        for _ in range(masks):
            width = int(torch.randint(int(size * share) + 1, ()))
            start = int(torch.randint(size - width + 1, ()))
            features.narrow(dim, start, width).zero_()
    return features


@cache
def _analysis(rate: int, bins: int) -> tuple[Tensor, Tensor]:
    """The window, and triangular filters evenly spaced in mels from 20 Hz to half the rate."""
    window = torch.hann_window(round(rate * _WINDOW_SECONDS))
    size = 1 << (len(window) - 1).bit_length()
    mels = _mel(torch.linspace(0, rate / 2, size // 2 + 1))
    edges = torch.linspace(_mel(torch.tensor(20.0)), mels[-1], bins + 2)
    distance = (mels - edges[1:-1, None]).abs() / (edges[1] - edges[0])
    return window, (1 - distance).clamp(min=0)


def _mel(hertz: Tensor) -> Tensor:
    return 2595 * torch.log10(1 + hertz / 700)

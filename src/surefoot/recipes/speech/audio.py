"""Recordings on disk: check one without decoding it all, and load it as mono at a given rate."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from surefoot.errors import SurefootError, need

_HASHED_BYTES = 1 << 16
_OTHER_ENDINGS = ("OPUS", "OGA", "AIF", "AIFC", "SPH", "SND", "WAVE")


@dataclass(frozen=True, slots=True)
class Clip:
    """Samples `start` to `stop` of an audio file, counted at the file's own `rate`."""

    path: str
    rate: int
    start: int
    stop: int
    checksum: int

    @property
    def seconds(self) -> float:
        return (self.stop - self.start) / self.rate

    def samples(self, rate: int) -> int:
        """The length of `load(rate)`."""
        return -(-(self.stop - self.start) * rate // self.rate)

    def load(self, rate: int) -> np.ndarray:
        soundfile = need("soundfile", "speech")
        try:
            channels, _ = soundfile.read(
                self.path, start=self.start, stop=self.stop, dtype="float32", always_2d=True
            )
        except soundfile.SoundFileError as error:
            raise SurefootError(
                f"{self.path} cannot be decoded ({error}). Replace it, or take it off the list."
            ) from error
        wave = channels.mean(axis=1)
        if rate == self.rate:
            return wave
        common = math.gcd(rate, self.rate)
        resample = need("scipy.signal", "speech").resample_poly
        return resample(wave, rate // common, self.rate // common).astype(np.float32)


def is_audio(path: Path) -> bool:
    """Whether a file's name is that of a format which libsndfile reads."""
    formats = {*need("soundfile", "speech").available_formats(), *_OTHER_ENDINGS} - {"RAW"}
    return path.suffix[1:].upper() in formats and path.name[0] != "."


def probe(path: Path) -> Clip:
    """The whole of a file. Raises ValueError, with the reason, if it is not usable audio."""
    soundfile = need("soundfile", "speech")
    try:
        checksum = _checksum(path)
        with soundfile.SoundFile(path) as audio:
            if audio.frames == 0:
                raise ValueError(f"{path} holds no sound")
            # A FLAC file that was cut short has a sound header, and fails only here.
            audio.seek(audio.frames - 1)
            audio.read(1)
            return Clip(str(path), audio.samplerate, 0, audio.frames, checksum)
    except OSError as error:
        raise ValueError(f"{path} cannot be read ({error.strerror})") from error
    except (soundfile.SoundFileError, TypeError) as error:  # TypeError: headerless .raw
        raise ValueError(f"{path} is damaged, or is not WAV, FLAC, MP3 or Ogg audio") from error


def _checksum(path: Path) -> int:
    """Of the size and both ends only: every start of a run checks every file of the corpus."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(_HASHED_BYTES)
        file.seek(max(len(head), size - _HASHED_BYTES))
        return xxhash.xxh3_64_intdigest(head + file.read(), seed=size)

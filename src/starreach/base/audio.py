"""The one reader of audio files, for clips and for recordings of noise alike.

soundfile (libsndfile) decodes and soxr resamples. libsndfile quietly gives what is left of a file
that was cut short, so the second half of this module compares each file with its own header.
"""

import mmap
import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from starreach.base import spool
from starreach.base.arrays import Array
from starreach.base.errors import InputError
from starreach.base.reading import MAX_BYTES, check_size, reading

SUFFIXES = [".wav", ".flac", ".aiff", ".aif", ".ogg", ".mp3", ".opus", ".oga", ".aifc", ".au"]
SUFFIXES += [".caf", ".sph", ".w64", ".rf64", ".wave"]
#: A long recording is spooled, so only this share of its size counts towards the limit on data.
_SPOOLED_SHARE = 1 / 32
_UNKNOWN_FRAMES = 2**63 - 1
#: A writer to a pipe cannot know the length, and claims about 2 or 4 GiB.
_UNKNOWN_LENGTH = 0x7F000000
#: The bits of each integer format. μ-law and A-law have those of their finest step.
_BITS = {"PCM_S8": 8, "PCM_U8": 8, "PCM_16": 16, "PCM_24": 24, "PCM_32": 32, "ULAW": 13, "ALAW": 12}
#: The formats that are lists of chunks, by their first bytes. Each has the offset of its first
#: chunk, the layout of a chunk's name and size, the alignment, and the chunk of samples.
_CHUNKED = {
    b"RIFF": (12, "<4sI", 2, b"data"),
    b"RIFX": (12, ">4sI", 2, b"data"),
    b"RF64": (12, "<4sI", 2, b"data"),
    b"FORM": (12, ">4sI", 2, b"SSND"),
    b"riff": (40, "<4s12xQ", 8, b"data"),  # Wave64
    b"caff": (8, ">4sQ", 1, b"data"),
}
#: The rates of MPEG layer III in kbit/s by their codes, in MPEG 1 and in MPEG 2 and 2.5.
_MPEG_1 = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG_2 = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_LAYER_3 = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")


@dataclass(frozen=True, eq=False)
class Audio:
    """A decoded recording.

    Attributes:
        samples: The values, [samples] or [samples, channel], with full scale at ±1. They are
            float32 wherever that holds the file's values exactly, and otherwise float64.
        rate: The sample rate in Hz.
        pcm_step: The resolution of the file, or 0 if it holds floats or is compressed.

    Example:
        >>> Audio(np.zeros((441, 2)), 44100).mono().resampled(16000).samples.shape
        (160,)
    """

    samples: Array = field(repr=False)
    rate: int
    pcm_step: float = 0.0

    @property
    def channels(self) -> int:
        return int(np.prod(self.samples.shape[1:]))

    def mono(self) -> "Audio":
        """Mix down to the mean of the channels, as librosa does."""
        if self.channels == 1:
            return self
        means = (block.mean(axis=1) for block in spool.blocks(self.samples))
        return replace(self, samples=spool.spooled(means))

    def resampled(self, rate: int) -> "Audio":
        """Resample at soxr's high quality, which is librosa's default.

        The filter can overshoot, so a recording that was within full scale is clipped to it.
        """
        if rate == self.rate:
            return self
        import soxr

        check_size(counted_size(self.samples.nbytes * rate // self.rate), MAX_BYTES)
        most = 1 if spool.peak(self.samples) <= 1 else np.inf
        stream = soxr.ResampleStream(self.rate, rate, self.channels, self.samples.dtype, "HQ")

        def parts() -> Iterator[Array]:
            yield from map(stream.resample_chunk, spool.blocks(self.samples))
            yield stream.resample_chunk(self.samples[:0], last=True)

        samples = spool.spooled(part.clip(-most, most) for part in parts())
        return replace(self, samples=samples, rate=rate)


def counted_size(size: int) -> int:
    """Return what a recording of this many bytes counts for in the limit on a data set's size."""
    return max(min(size, spool.MOST_IN_MEMORY), int(size * _SPOOLED_SHARE))


def read_audio(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES, used: int = 0) -> Audio:
    """Read an audio file, at its own rate and with its own channels. A long one is spooled.

    Args:
        path: The file, in any format that libsndfile reads.
        max_bytes: The limit on the decoded size.
        used: The bytes of that limit which other files have taken.

    Raises:
        InputError: The file is missing, is not audio, was cut short, or is past the limit.
    """
    import soundfile

    class Forward(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            return False  # soundfile would seek after each read, which fails at an unknown length

    def decoded(file: Any) -> Iterator[Array]:
        dtype, size = np.dtype("float64" if file.subtype in ("PCM_32", "DOUBLE") else "float32"), 0
        if file.frames != _UNKNOWN_FRAMES:
            check_size(used + counted_size(file.frames * file.channels * dtype.itemsize), max_bytes)
        while True:
            yield (block := file.read(min(file.frames, spool.BLOCK // file.channels), dtype.name))
            check_size(used + counted_size(size := size + block.nbytes), max_bytes)
            if not len(block):
                return

    with reading(path) as path:
        try:
            with Forward(os.fsencode(path) if os.name == "posix" else path) as file:
                samples = spool.spooled(decoded(file))
                with path.open("rb") as raw:
                    content = mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ)
                if not _is_whole(content, file, len(samples)):
                    raise InputError(f"{path} is damaged: only a part of it can be read")
                step = 2.0 ** (1 - _BITS[file.subtype]) if file.subtype in _BITS else 0.0
                return Audio(samples, file.samplerate, step)
        except (soundfile.LibsndfileError, TypeError) as error:
            cause = getattr(error, "error_string", "it has no header")
            raise InputError(f"{path} is damaged, empty or not audio ({cause})") from error


def _is_whole(content: mmap.mmap, file: Any, samples: int) -> bool:
    """Tell whether the `samples` that were read from the `SoundFile` are all of it."""
    if file.format == "OGG":
        return _ogg_ends(content)
    if file.subtype == "MPEG_LAYER_III":
        return _mp3_is_whole(content, file, samples)
    if file.format == "NIST":
        stated = re.search(rb"sample_count -i (\d+)", content[:1024])
        return stated is None or samples >= int(stated[1])
    start, size = _stated_extent(content)
    return not (samples < file.frames < _UNKNOWN_LENGTH or len(content) - start < size)


def _stated_extent(content: mmap.mmap) -> tuple[int, int]:
    """Return the offset and the size in bytes of the samples, or zeros if no header states them."""
    magic, start, size = content[:4], 0, 0
    if magic in (b".snd", b"dns."):  # AU
        start, size = struct.unpack_from(">II" if magic == b".snd" else "<II", content, 4)
    elif magic in _CHUNKED:
        start, layout, alignment, wanted = _CHUNKED[magic]
        header, name = struct.calcsize(layout), b""
        while name != wanted:
            start += size + -size % alignment + header
            if start > len(content):
                return 0, 0
            name, size = struct.unpack_from(layout, content, start - header)
            size = max(size - header, 0) if magic == b"riff" else size  # Wave64 counts the header
        if magic == b"RF64" and content[12:16] == b"ds64":
            (size,) = struct.unpack_from("<Q", content, 28)
    return (start, size) if size < _UNKNOWN_LENGTH else (0, 0)


def _ogg_ends(content: mmap.mmap) -> bool:
    """Tell whether the last page is whole and has the end-of-stream flag (RFC 3533, section 6)."""
    at, ended = 0, False
    while content[at : at + 4] == b"OggS" and at + 27 <= len(content):
        ended = bool(content[at + 5] & 4)
        body = at + 27 + content[at + 26]
        at = body + sum(content[at + 27 : body])
    return ended and at <= len(content)


def _mp3_is_whole(content: mmap.mmap, file: Any, samples: int) -> bool:
    at = 0
    if content[:3] == b"ID3":  # a tag, whose size is in four digits of seven bits
        at = 10 + sum(digit << 7 * k for k, digit in enumerate(content[9:5:-1]))
    if not (first := _LAYER_3.search(content, at)):
        return True
    at = first.start()
    if re.search(b"Xing|Info", content[at : at + 42]):  # it states the length
        return bool(samples >= file.frames)
    # Otherwise libsndfile stops at a guess from the first frame's size, so count the frames.
    rates, per_frame = (_MPEG_1, 1152) if file.samplerate >= 32000 else (_MPEG_2, 576)
    frames = 0
    while _LAYER_3.match(content, at) and at + 2 < len(content) and rates[content[at + 2] >> 4]:
        code = content[at + 2]
        at += 125 * per_frame * rates[code >> 4] // file.samplerate + (code >> 1 & 1)
        frames += 1
    return at <= len(content) and samples >= (frames - 2) * per_frame  # decoding lags two frames

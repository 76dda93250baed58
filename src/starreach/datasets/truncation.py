"""Whether an audio file was read whole: libsndfile quietly gives what is left of a cut one."""

import re
from pathlib import Path
from typing import Any

#: How libsndfile logs a length in the header that the file does not reach.
_CLAIMS = (
    r"^\s*(?:data|SSND|riff|Data Size) *: (?P<claimed>\d+) \(should be (?P<found>\d+)\)",
    r"frame count (?P<found>\d+) does not match value from 'ds64' chunk of (?P<claimed>\d+)",
)
#: A writer to a pipe cannot know the length, and claims about 2 or 4 GiB.
_UNKNOWN_LENGTH = 0x7F000000
#: The rates of MPEG layer III in kbit/s by their codes, in MPEG 1 and in MPEG 2 and 2.5.
_MPEG_1 = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG_2 = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_LAYER_3 = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")


def is_cut_short(path: Path, file: Any, samples: int) -> bool:
    """`samples` were read from `file`, the `SoundFile` at `path`."""
    if file.format == "OGG":
        return not _ogg_ends(path.read_bytes())
    if file.subtype == "MPEG_LAYER_III":
        return not _mp3_is_whole(path.read_bytes(), file, samples)
    if file.format == "NIST":
        stated = re.search(rb"sample_count -i (\d+)", path.read_bytes()[:1024])
        return stated is not None and samples < int(stated[1])
    claims = (re.search(claim, file.extra_info, re.MULTILINE) for claim in _CLAIMS)
    return samples < file.frames < _UNKNOWN_LENGTH or any(
        claim and int(claim["found"]) < int(claim["claimed"]) < _UNKNOWN_LENGTH for claim in claims
    )


def _ogg_ends(content: bytes) -> bool:
    """Whether the last page is whole and has the end-of-stream flag (RFC 3533, section 6)."""
    at, ended = 0, False
    while content.startswith(b"OggS", at) and at + 27 <= len(content):
        ended = bool(content[at + 5] & 4)
        body = at + 27 + content[at + 26]
        at = body + sum(content[at + 27 : body])
    return ended and at <= len(content)


def _mp3_is_whole(content: bytes, file: Any, samples: int) -> bool:
    at = 0
    if content.startswith(b"ID3"):  # a tag, whose size is in four digits of seven bits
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

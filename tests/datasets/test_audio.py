import hashlib
import os
import sys
import tarfile
import threading
import wave
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import soundfile

from starreach.base.errors import InputError, UnsupportedError
from starreach.datasets import load_dataset, map_labels, speech
from starreach.datasets.audio import check_format, write_wav

CLIP = np.sin(np.arange(800) / 7) * 0.9


def write(folder, *names, x=CLIP, rate=8000, subtype="PCM_16"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / name, x, rate, subtype)
    return folder / names[0]


@pytest.mark.parametrize(
    ("name", "subtype", "step"),
    [
        ("a.wav", "PCM_U8", 2**-7),
        ("a.WAV", "PCM_16", 2**-15),
        ("a.wav", "PCM_24", 2**-23),
        ("a.wav", "PCM_32", 2**-31),
        ("a.wav", "FLOAT", 0),
        ("a.wav", "DOUBLE", 0),
        ("a.flac", "PCM_S8", 2**-7),
        ("a.flac", "PCM_24", 2**-23),
    ],
)
def test_sample_formats(tmp_path, name, subtype, step):
    data = load_dataset(write(tmp_path, name, subtype=subtype))
    assert (data.sample_rate, data.pcm_steps[0]) == (8000, step)
    assert abs(data.sequences[0] - CLIP).max() <= (2**-24 if subtype == "FLOAT" else step)


def test_16_bit_values_are_exact(tmp_path):
    values = np.array([-32768, -1, 0, 32767], "<i2")
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(values.tobytes())
    assert (load_dataset(tmp_path / "a.wav").sequences[0] * 32768).tolist() == values.tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_written_clip_keeps_every_bit(tmp_path, dtype):
    x = (CLIP * 1.2).astype(dtype)
    write_wav(tmp_path / "a.wav", x[None], 16000)
    assert load_dataset(tmp_path / "a.wav").sequences[0].tolist() == x.tolist()


@pytest.mark.parametrize(
    "content",
    [
        "path,label\nclips/é 1.wav,yes\nb.flac,no\n",
        "\ufeffMy clips;;\r\n\r\nLabel;Who;Path\r\nyes;x;clips\\é 1.wav\r\n;;\r\nno;y;b.flac\r\n",
        "id,file,class\n7,clips/é 1.wav,1.0\n8,b.flac,0.0\n",
    ],
)
def test_list_of_files(tmp_path, content):
    write(tmp_path, "clips/é 1.wav", "b.flac")
    (tmp_path / "d.csv").write_bytes(content.encode())
    data = load_dataset(tmp_path / "d.csv")
    assert (data.names, data.labels.tolist()) == (("clips/é 1.wav", "b.flac"), [1, 0])
    (tmp_path / "b.flac").unlink()
    with pytest.raises(InputError, match=r"'b\.flac' is not in"):
        load_dataset(tmp_path / "d.csv")


def test_a_folder_for_each_class(tmp_path):
    write(tmp_path, "test/no/a.wav", "test/yes/deep/b.flac", "test/yes/._b.wav", "train/no/c.wav")
    (tmp_path / "test/up").mkdir()
    for folder in (tmp_path, tmp_path / "test"):
        assert map_labels(load_dataset(folder), 3).labels.tolist() == [0, 2]
    write(tmp_path, "numbers/2/a.wav", "numbers/10/a.wav")
    assert map_labels(load_dataset(tmp_path / "numbers"), 11).labels.tolist() == [10, 2]
    with pytest.raises(InputError, match="no audio files"):
        load_dataset(tmp_path / "test/up")
    with pytest.raises(UnsupportedError, match="limit"):
        load_dataset(tmp_path / "test", max_bytes=4000)


def test_rates_and_channels_are_named_and_never_converted(tmp_path):
    write(tmp_path, "a.wav")
    write(tmp_path, "b.wav", rate=16000)
    with pytest.raises(InputError, match=r"b\.wav.*16000 Hz.*a\.wav.*8000 Hz"):
        load_dataset(tmp_path)
    stereo = load_dataset(write(tmp_path, "b.wav", x=np.c_[CLIP, CLIP]))
    with pytest.raises(InputError, match=r"2 channels.*1 channel"):
        load_dataset(tmp_path)
    check_format(stereo, 8000, 2)
    with pytest.raises(InputError, match=r"8000 Hz.*expects 16000 Hz"):
        check_format(stereo, 16000)
    with pytest.raises(InputError, match=r"2 channels.*expects 1"):
        check_format(stereo, None, 1)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.aiff"])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
def test_a_file_cut_short_is_named(tmp_path, name, share):
    content = write(tmp_path, name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(share * len(content))])
    with pytest.raises(InputError, match=f"{name} is damaged"):
        load_dataset(tmp_path)


def test_clips_with_nothing_or_nan(tmp_path):
    with pytest.raises(InputError, match=r"a\.wav\) is empty"):
        load_dataset(write(tmp_path, "a.wav", x=np.zeros(0)))
    with pytest.raises(InputError, match=r"a\.wav\) has NaN"):
        load_dataset(write(tmp_path, "a.wav", x=CLIP * np.nan, subtype="FLOAT"))


def test_speech_commands_splits(tmp_path):
    write(tmp_path, "no/a.wav", "no/b.wav", "yes/c.wav", "_background_noise_/d.wav")
    (tmp_path / "testing_list.txt").write_text("yes/c.wav\n")
    with pytest.raises(InputError, match=r"needs validation_list\.txt"):
        speech.speech_commands(tmp_path, split="train")
    (tmp_path / "validation_list.txt").write_bytes(b"no/a.wav\r\n")
    expected = {None: ("yes/c.wav",), "validation": ("no/a.wav",), "train": ("no/b.wav",)}
    for split, names in expected.items():
        data = load_dataset(tmp_path, split=split)
        assert (data.names, data.class_names) == (names, ("no", "yes"))
    assert len(load_dataset(tmp_path, split="all")) == 3


def test_the_real_layouts(public):
    for name, folder in (("fsdd", "fsdd"), ("gsc", "speech_commands")):
        data = load_dataset(public(folder))
        reference = np.load(public(f"prover/{name}_reference.npz"))
        expected = dict(zip(reference["path"], reference["label"], strict=True))
        assert len(data) == len(expected)
        for path, label in zip(data.names, data.labels, strict=True):
            assert [y for p, y in expected.items() if p.endswith(path)] == [label]


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A small FSDD on a loopback server, in place of the real one."""
    names = ["recordings/3_ann_4.wav", "recordings/7_ann_5.wav"]
    clip = write(tmp_path / "fsdd-1", *names)
    with tarfile.open(tmp_path / "fsdd.tar.gz", "w:gz") as tar:
        tar.add(tmp_path / "fsdd-1", "fsdd-1")
        tar.add(clip, "../outside.wav")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("STARREACH_DATA", str(tmp_path / "cache"))
    yield speech.Archive(
        "small",
        f"http://127.0.0.1:{server.server_port}/fsdd.tar.gz",
        hashlib.sha256((tmp_path / "fsdd.tar.gz").read_bytes()).hexdigest(),
        hashlib.sha256(clip.read_bytes() * 2).hexdigest(),
    )
    server.shutdown()
    server.server_close()


def test_fetching_happens_once(served, tmp_path, monkeypatch):
    monkeypatch.setattr(speech, "FSDD", served)
    assert speech.fsdd().labels.tolist() == [3]
    (tmp_path / "fsdd.tar.gz").unlink()
    assert speech.fsdd(split="train").labels.tolist() == [7]
    assert not list(tmp_path.rglob("outside.wav"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sha256": "0" * 64}, "SHA256"),
        ({"clips_sha256": "0"}, "SHA256"),
        ({"max_bytes": 9}, "more than"),
    ],
)
def test_a_wrong_download_leaves_nothing(served, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        speech.fetch(replace(served, **change))
    with pytest.raises(InputError, match="404"):
        speech.fetch(replace(served, url=served.url + "x"))
    assert not list((tmp_path / "cache").iterdir())


NOISE = np.random.default_rng(0).normal(size=48000) / 10


@pytest.mark.parametrize(
    ("suffix", "kind", "subtype"),
    [
        ("wav", "RF64", None),
        ("w64", "W64", None),
        ("au", "AU", None),
        ("sph", "NIST", None),
        ("ogg", "OGG", "VORBIS"),
        ("opus", "OGG", "OPUS"),
        ("mp3", "MP3", None),
    ],
)
def test_every_format_is_found_and_is_refused_when_cut(tmp_path, suffix, kind, subtype):
    path = tmp_path / f"a.{suffix}"
    soundfile.write(path, NOISE, 16000, subtype, format=kind)
    content = path.read_bytes()
    np.testing.assert_allclose(
        load_dataset(tmp_path).sequences, [soundfile.read(path)[0]], atol=1e-6
    )
    between_pages = [content.rindex(b"OggS")] if kind == "OGG" else []
    for end in [len(content) // 2, len(content) - 5, *between_pages]:
        path.write_bytes(content[:end])
        with pytest.raises(InputError, match="damaged"):
            load_dataset(tmp_path)


def test_an_mp3_that_does_not_state_its_length_is_read_whole_or_refused(tmp_path):
    path = tmp_path / "a.mp3"
    swelling = NOISE * (np.arange(len(NOISE)) > 20000)
    contents = []
    for x in (swelling, swelling[::-1]):
        soundfile.write(path, x, 44100)
        content = path.read_bytes()
        contents.append(content[content.index(content[:2], 100) :])  # from the second frame on
    path.write_bytes(contents[0] + b"TAG" + bytes(125))
    assert len(load_dataset(path).sequences[0]) >= len(NOISE)
    # The decoder takes a loud start's large frames for the size of all, and stops early.
    for content in (contents[0][:-9], contents[1]):
        path.write_bytes(content)
        with pytest.raises(InputError, match="only a part"):
            load_dataset(path)


def test_a_flac_file_of_unknown_length(tmp_path):
    path = write(tmp_path, "a.flac", x=NOISE)
    clean, content = load_dataset(path).digest(), bytearray(path.read_bytes())
    content[22:26] = bytes(4)  # STREAMINFO's count of samples, as a writer to a pipe leaves it
    path.write_bytes(content)
    assert load_dataset(path).digest() == clean
    path.write_bytes(content[:-999])
    with pytest.raises(InputError, match="damaged"):
        load_dataset(path)


def test_audio_that_cannot_be_read_is_not_skipped(tmp_path):
    write(tmp_path, "yes/a.wav")
    (tmp_path / "yes/a.m4a").touch()
    assert len(load_dataset(tmp_path)) == 1
    (tmp_path / "yes/b.M4A").touch()
    with pytest.raises(InputError, match=r"b\.M4A .* convert it"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("train", "test"), [("Train", "Test"), ("training", "TESTING"), ("train_set", "test-data")]
)
def test_splits_under_any_usual_name(tmp_path, train, test):
    write(tmp_path, f"{train}/no/a.wav", f"{train}/yes/a.wav")
    with pytest.raises(InputError, match='no test split here; give `split="train"`'):
        load_dataset(tmp_path)
    write(tmp_path, f"{test}/yes/b.wav", "Val/no/c.wav")
    assert load_dataset(tmp_path).names == ("yes/b.wav",)
    assert load_dataset(tmp_path, split="validation").names == ("no/c.wav",)
    everything = load_dataset(tmp_path, split="all")
    assert (everything.class_names, sum(everything.labels)) == (("no", "yes"), 2)


@pytest.mark.parametrize("classes", [("car", "train"), ("invalid", "valid")])
def test_a_class_may_have_the_name_of_a_split(tmp_path, classes):
    write(tmp_path, *(f"{name}/anna/a.wav" for name in classes))
    assert load_dataset(tmp_path).class_names == classes


@pytest.mark.skipif(sys.platform != "linux", reason="other systems hold names as Unicode")
def test_file_names_in_other_encodings_and_unicode_forms(tmp_path):
    write(tmp_path, "e\u0301te\u0301/a.wav", "hiver/b.wav")
    (tmp_path / "hiver/b.wav").rename(tmp_path / os.fsdecode(b"hiver/\xe9.wav"))
    data = load_dataset(tmp_path)
    assert (data.class_names, data.names[0]) == (("hiver", "\u00e9t\u00e9"), "hiver/\\xe9.wav")
    (tmp_path / "list.csv").write_text("path,label\n\u00e9t\u00e9/a.wav,1\n", "utf-8")
    assert len(load_dataset(tmp_path / "list.csv")) == 1


def test_what_a_list_says_and_is_not_followed_is_named(tmp_path):
    write(tmp_path, "yes/a.wav")
    (tmp_path / "list.csv").write_text("path,start,label,split\nyes/a.wav,0,1,a\nyes/a.wav,2,0,b\n")
    with pytest.warns(UserWarning, match="column") as caught:
        assert len(load_dataset(tmp_path / "list.csv")) == 2
    assert [str(w.message).split()[-2] for w in caught] == ["split", "start"]
    (tmp_path / "testing_list.txt").write_text("yes/a.wav\nyes/b.wav\nno/a.wav\n")
    with pytest.warns(UserWarning, match=r"1 clips .* missing, such as yes/b\.wav"):
        assert len(load_dataset(tmp_path)) == 1

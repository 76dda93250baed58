import hashlib
import os
import struct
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
from starreach.datasets.audio import fit_audio, write_wav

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


def test_clips_are_resampled_once_and_mixed_down(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate // 10) / rate) / 2

    write(tmp_path, "a.wav", x=tone(8000))
    write(tmp_path, "b.wav", x=np.c_[1.5 * tone(44100), 0.5 * tone(44100)], rate=44100)
    data = load_dataset(tmp_path)
    with pytest.raises(InputError, match="8000 and 44100 Hz; give the model's"):
        fit_audio(data)
    a, b = (fitted := fit_audio(data, 8000, mono=True)).sequences
    assert a.tolist() == soundfile.read(tmp_path / "a.wav")[0].tolist()
    np.testing.assert_allclose(b[100:-100], tone(8000)[100:-100], atol=1e-3)
    assert fitted.conversions == (
        "1 of the 2 clips was resampled from 44100 Hz to 8000 Hz.",
        "1 of the 2 clips was mixed down to one channel.",
    )
    assert fitted.subset([0]).conversions == ()


def test_a_model_that_takes_stereo_gets_it_and_resampling_keeps_to_full_scale(tmp_path):
    square = np.sign(CLIP) * 0.999
    data = load_dataset(write(tmp_path, "a.wav", x=np.c_[square, square]))
    assert fit_audio(data, 8000) is data
    (x,) = fit_audio(data, 16000).sequences
    assert (x.shape, abs(x).max()) == ((1600, 2), 1)


def test_only_a_clip_that_is_a_little_short_is_padded(tmp_path):
    data = load_dataset(write(tmp_path, "a.wav"))
    padded = fit_audio(data, length=1000)
    assert padded.sequences[0].tolist() == [*data.sequences[0], *[0] * 200]
    assert padded.conversions == ("The clip was padded with silence to 1000 samples.",)
    assert [fit_audio(data, length=n) is data for n in (700, 800, 1601)] == [True] * 3
    with pytest.raises(InputError, match="convert both first"):
        fit_audio(data.replace(targets=[np.zeros(800)]), length=1000)


def test_a_cut_is_seen_behind_a_long_comment(tmp_path):
    whole, info = write(tmp_path, "a.wav").read_bytes(), b"INFOICMT" + struct.pack("<I", 1900)
    body = whole[8:36] + b"LIST" + struct.pack("<I", 1912) + info + b"c" * 1899 + b"\0" + whole[36:]
    content = b"RIFF" + struct.pack("<I", len(body)) + body
    (tmp_path / "a.wav").write_bytes(content)
    assert len(load_dataset(tmp_path).sequences[0]) == len(CLIP)
    (tmp_path / "a.wav").write_bytes(content[:-2])
    with pytest.raises(InputError, match="only a part"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("out", ["run", "runs/first", "yes/run"])
@pytest.mark.parametrize("clips", [("no/a.wav", "yes/b.wav"), ("a.wav",)])
def test_a_results_folder_among_the_clips_is_not_data(tmp_path, clips, out):
    write(tmp_path, *clips)
    before = load_dataset(tmp_path).digest()
    write(tmp_path, f"{out}/counterexamples/0.wav")
    (tmp_path / out / "manifest.json").write_text('{"format": 2, "starreach": "0.2.0"}')
    assert load_dataset(tmp_path).digest() == before


@pytest.mark.parametrize(
    "content", ["b.wav\na.wav\n", "Path\nb.wav\na.wav\n", "id,file\n1,b.wav\n2,a.wav"]
)
def test_a_list_of_clips_without_labels(tmp_path, content):
    write(tmp_path, "a.wav", "b.wav")
    (tmp_path / "list.txt").write_text(content)
    data = load_dataset(tmp_path / "list.txt")
    assert (data.names, data.labels) == (("b.wav", "a.wav"), None)


def test_a_column_that_may_be_the_labels_is_not_dropped(tmp_path):
    write(tmp_path, "a.wav")
    (path := tmp_path / "list.csv").write_text("file,word\na.wav,yes\n")
    with pytest.raises(InputError, match="name it with `label=`"):
        load_dataset(path)
    assert load_dataset(path, label="word").class_names == ("yes",)
    assert load_dataset(path, label="none").labels is None


@pytest.mark.parametrize(
    "content",
    [
        "file,label\nb.wav,no\nc.wav,no\na.wav,yes\n",
        "clips/b.wav;no\nclips/a.wav;yes\n",
        "id,class\nb,0\na,1",
    ],
)
def test_labels_are_matched_with_clips_by_name(tmp_path, content):
    write(tmp_path, "clips/a.wav", "clips/b.wav")
    (tmp_path / "y.csv").write_text(content)
    assert load_dataset(tmp_path / "clips", tmp_path / "y.csv").labels.tolist() == [1, 0]
    write(tmp_path, "clips/d.wav")
    with pytest.raises(InputError, match=r"label of d\.wav"):
        load_dataset(tmp_path / "clips", tmp_path / "y.csv")


def test_the_splits_of_a_file_of_labels_choose_the_clips(tmp_path):
    write(tmp_path, "clips/a.wav", "clips/b.wav")
    (tmp_path / "y.csv").write_text("file,label,split\na.wav,no,train\nb.wav,yes,test\n")
    for split, name, label in (None, "b.wav", 1), ("train", "a.wav", 0):
        data = load_dataset(tmp_path / "clips", tmp_path / "y.csv", split=split)
        assert (data.names, data.labels.tolist()) == ((name,), [label])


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


def test_a_list_cuts_clips_at_its_start_and_end(tmp_path):
    whole = soundfile.read(write(tmp_path, "a.wav"))[0].tolist()
    (path := tmp_path / "list.csv").write_text(
        "path,start,end,label\na.wav,0,0.05,1\na.wav,.06,.1,0"
    )
    assert [x.tolist() for x in load_dataset(path).sequences] == [whole[:400], whole[480:]]
    path.write_text("path,start,end,label\na.wav,0,400,1\n")
    with pytest.raises(InputError, match="give these times in seconds"):
        load_dataset(path)


def test_missing_clips_of_speech_commands_are_counted(tmp_path):
    write(tmp_path, "yes/a.wav")
    (tmp_path / "testing_list.txt").write_text("yes/a.wav\nyes/b.wav\nno/a.wav\n")
    with pytest.warns(UserWarning, match=r"1 clips .* missing, such as yes/b\.wav"):
        assert len(load_dataset(tmp_path)) == 1

"""Speech, through OpenAI's client."""

import io
import wave
from collections.abc import Iterator

import openai
import pytest
from conftest import ROOT, serving

SPEECH = ROOT / "tests/data/speech"
SAID = "Please call me tomorrow morning."


@pytest.fixture(scope="module")
def audio(tmp_path_factory: pytest.TempPathFactory) -> Iterator[openai.resources.Audio]:
    with serving(tmp_path_factory, "openai/whisper-base") as url:
        yield openai.OpenAI(base_url=f"{url}/v1", api_key="none").audio


def stereo_wav() -> bytes:
    with wave.open(str(SPEECH / "speech.wav")) as mono:
        samples = mono.readframes(mono.getnframes())
    file = io.BytesIO()
    with wave.open(file, "wb") as stereo:
        stereo.setparams((2, 2, 48_000, 0, "NONE", ""))
        stereo.writeframes(b"".join(samples[at : at + 2] * 6 for at in range(0, len(samples), 2)))
    return file.getvalue()


@pytest.mark.parametrize("kind", ["wav", "mp3", "m4a", "webm"])
def test_it_transcribes_48_khz_stereo(audio: openai.resources.Audio, kind: str) -> None:
    sound = stereo_wav() if kind == "wav" else (SPEECH / f"speech.{kind}").read_bytes()
    assert audio.transcriptions.create(model="whisper-1", file=(f"a.{kind}", sound)).text == SAID


def test_each_form_of_reply_has_the_text(audio: openai.resources.Audio) -> None:
    create, file = audio.transcriptions.create, SPEECH / "speech.mp3"
    verbose = create(
        model="whisper-1",
        file=file,
        response_format="verbose_json",
        timestamp_granularities=["segment"],
    )
    assert [segment.text for segment in verbose.segments or []] == [f" {SAID}"]
    assert verbose.language == "english" and 2 < verbose.duration < 4
    assert create(model="whisper-1", file=file, response_format="text") == f"{SAID}\n"
    subtitles = create(model="whisper-1", file=file, response_format="vtt")
    assert subtitles.startswith("WEBVTT\n\n00:00:00.000 --> ") and SAID in subtitles
    events = [event.to_dict() for event in create(model="whisper-1", file=file, stream=True)]
    assert [events[0]["delta"], events[-1]["text"]] == [SAID, SAID]


def test_it_translates_and_refuses_what_is_no_sound(audio: openai.resources.Audio) -> None:
    english = audio.translations.create(model="whisper-1", file=SPEECH / "german.opus")
    assert "Good morning" in english.text
    with pytest.raises(openai.BadRequestError, match="cannot be read as WAV"):
        audio.transcriptions.create(model="whisper-1", file=("a.mp3", b"some text"))

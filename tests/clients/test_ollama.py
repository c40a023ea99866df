"""The official `ollama` client."""

import json
from typing import Any

import ollama
import pytest
from weather import CITY, FORECAST, WEATHER_QUESTION

MODEL = "smollm2-360m"
OPTIONS = {"temperature": 0, "num_predict": 60}


@pytest.fixture
def client(url: str) -> ollama.Client:
    return ollama.Client(host=url, timeout=120)


def test_a_tool_round_trip(client: ollama.Client) -> None:
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]

    def called(city: str) -> dict[str, object]:
        return {
            "role": "assistant",
            "tool_calls": [{"function": {"name": "weather", "arguments": {"city": city}}}],
        }

    # This API cannot require a call, and so small a model makes one only after examples.
    messages: list[Any] = []
    for city in ["Rome", "Lima"]:
        messages += [{"role": "user", "content": f"How warm is it in {city}?"}, called(city)]
        forecast = f"It is {len(messages) + 20} degrees in {city}."
        messages += [
            {"role": "tool", "content": forecast},
            {"role": "assistant", "content": forecast},
        ]
    messages.append({"role": "user", "content": WEATHER_QUESTION})
    chunks = client.chat(MODEL, messages, tools=tools, options=OPTIONS, stream=True)
    said = next(chunk.message for chunk in chunks if chunk.message.tool_calls)
    assert said.tool_calls and said.tool_calls[0].function.arguments == {"city": "Oslo"}

    messages += [said, {"role": "tool", "tool_name": "weather", "content": FORECAST}]
    assert "17" in (
        client.chat(MODEL, messages, tools=tools, options=OPTIONS).message.content or ""
    )


def test_generate_embed_and_the_lists(client: ollama.Client) -> None:
    reply = client.generate(MODEL, "What is the capital of France?", format=CITY, options=OPTIONS)
    assert json.loads(reply.response or "") == {"city": "Paris"}
    assert len(client.embed(MODEL, "one").embeddings[0]) == 960
    assert [model.model for model in client.list().models] == [MODEL]
    assert client.ps().models[0].context_length == 8192
    assert client.show(MODEL).capabilities == ["completion", "tools"]

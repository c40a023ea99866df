"""The official `anthropic` client."""

from typing import Any

import anthropic
import pytest
from anthropic.types import ToolParam
from weather import CITY, FORECAST, WEATHER_QUESTION

TOOLS: list[ToolParam] = [{"name": "weather", "input_schema": CITY}]
GREEDY = {"temperature": 0}


@pytest.fixture
def client(url: str) -> anthropic.Anthropic:
    """It checks every reply against its types."""
    return anthropic.Anthropic(
        base_url=url, api_key="unused", max_retries=0, timeout=120, _strict_response_validation=True
    )


def test_a_tool_round_trip(client: anthropic.Anthropic) -> None:
    messages: list[Any] = [{"role": "user", "content": WEATHER_QUESTION}]
    with client.messages.stream(
        model="any",
        max_tokens=99,
        messages=messages,
        tools=TOOLS,
        tool_choice={"type": "tool", "name": "weather"},
        extra_body=GREEDY,
    ) as stream:
        first = stream.get_final_message()
    call = first.content[0]
    assert call.type == "tool_use" and call.input == {"city": "Oslo"}
    assert first.stop_reason == "tool_use"

    result = {"type": "tool_result", "tool_use_id": call.id, "content": FORECAST}
    messages += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = client.messages.create(
        model="any",
        max_tokens=60,
        messages=messages,
        tools=TOOLS,
        tool_choice={"type": "none"},
        extra_body=GREEDY,
    )
    assert second.content[0].type == "text" and "17" in second.content[0].text
    counted = client.messages.count_tokens(model="any", messages=messages, tools=TOOLS)
    assert second.usage.cache_read_input_tokens
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == counted.input_tokens


def test_an_overflow_says_so(client: anthropic.Anthropic) -> None:
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(
            model="any", max_tokens=9, messages=[{"role": "user", "content": "word " * 9000}]
        )

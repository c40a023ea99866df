"""The official `openai` client."""

from typing import Any

import openai
import pytest
from openai.types.chat import ChatCompletionFunctionToolParam, ChatCompletionMessageParam
from openai.types.responses import FunctionToolParam, Response
from weather import CITY, FORECAST, WEATHER_QUESTION

QUESTION: list[ChatCompletionMessageParam] = [
    {"role": "user", "content": "What is the capital of France?"}
]


@pytest.fixture
def client(url: str) -> openai.OpenAI:
    """It checks every reply against its types."""
    return openai.OpenAI(
        base_url=f"{url}/v1",
        api_key="unused",
        max_retries=0,
        timeout=120,
        _strict_response_validation=True,
    )


def test_a_chat_is_the_same_streamed_and_not(client: openai.OpenAI) -> None:
    model = client.models.list().data[0].id
    whole = client.chat.completions.create(model=model, messages=QUESTION, temperature=0)
    assert "Paris" in (whole.choices[0].message.content or "")

    with client.chat.completions.stream(
        model=model, messages=QUESTION, temperature=0, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.usage and streamed.usage.prompt_tokens_details
    assert streamed.usage.prompt_tokens_details.cached_tokens == streamed.usage.prompt_tokens - 1


def test_a_text_completion_has_logprobs(client: openai.OpenAI) -> None:
    reply = client.completions.create(
        model="any", prompt="1, 2, 3, 4,", max_tokens=2, temperature=0, logprobs=3
    )
    assert reply.choices[0].text == " 5"
    assert reply.choices[0].logprobs and reply.choices[0].logprobs.text_offset == [0, 1]


def test_an_overflow_is_a_bad_request(client: openai.OpenAI) -> None:
    with pytest.raises(openai.BadRequestError) as raised:
        client.completions.create(model="any", prompt=[30] * 9000, stream=True)
    assert raised.value.code == "context_length_exceeded"


def test_a_tool_round_trip_in_chat(client: openai.OpenAI) -> None:
    tools: list[ChatCompletionFunctionToolParam] = [
        {"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}
    ]
    messages: list[Any] = [{"role": "user", "content": WEATHER_QUESTION}]
    with client.chat.completions.stream(
        model="any",
        messages=messages,
        tools=tools,
        tool_choice="required",
        parallel_tool_calls=False,
        temperature=0,
    ) as stream:
        first = stream.get_final_completion()
    said = first.choices[0].message
    assert said.tool_calls and said.tool_calls[0].function.parsed_arguments == {"city": "Oslo"}

    messages += [said, {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": FORECAST}]
    second = client.chat.completions.create(
        model="any",
        messages=messages,
        tools=tools,
        tool_choice="none",
        temperature=0,
        max_tokens=60,
    )
    assert "17" in (second.choices[0].message.content or "")
    assert first.usage and second.usage and second.usage.prompt_tokens_details
    assert (second.usage.prompt_tokens_details.cached_tokens or 0) >= first.usage.total_tokens - 1


def test_a_tool_round_trip_in_responses(client: openai.OpenAI) -> None:
    tools: list[FunctionToolParam] = [
        {"type": "function", "name": "weather", "parameters": CITY, "strict": True}
    ]
    items: list[Any] = [{"role": "user", "content": WEATHER_QUESTION}]
    with client.responses.stream(
        model="any",
        input=items,
        tools=tools,
        tool_choice={"type": "function", "name": "weather"},
        temperature=0,
    ) as stream:
        call = stream.get_final_response().output[0]
    assert call.type == "function_call" and call.parsed_arguments == {"city": "Oslo"}

    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": FORECAST}]
    with client.responses.stream(
        model="any",
        input=items,
        tools=tools,
        tool_choice="none",
        temperature=0,
        max_output_tokens=60,
    ) as stream:
        events = list(stream)
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert "17" in text

    raw = client.responses.with_raw_response.create(
        model="any",
        input=items,
        tools=tools,
        tool_choice="none",
        temperature=0,
        max_output_tokens=60,
    )
    assert Response.model_validate_json(raw.text).output_text == text


def test_structured_output_and_embeddings(client: openai.OpenAI) -> None:
    class Capital(openai.BaseModel):
        city: str

    parsed = client.chat.completions.parse(
        model="any", messages=QUESTION, response_format=Capital, temperature=0
    )
    capital = parsed.choices[0].message.parsed
    assert capital and capital.city == "Paris"
    # The client asks for base64, which its own strict check would take for a fault.
    lenient = openai.OpenAI(base_url=client.base_url, api_key="unused")
    embedded = lenient.embeddings.create(model="any", input=["one", "two"])
    assert [len(item.embedding) for item in embedded.data] == [960, 960]

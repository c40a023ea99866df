"""The official `openai` client."""

import openai
import pytest
from openai.types.chat import ChatCompletionMessageParam

QUESTION: list[ChatCompletionMessageParam] = [
    {"role": "user", "content": "What is the capital of France?"}
]


@pytest.fixture
def client(url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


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

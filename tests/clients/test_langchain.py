"""LangChain's classes for Ollama and for Cohere."""

from collections.abc import Iterator

import cohere
import pytest
from conftest import serving
from langchain_cohere import CohereEmbeddings, CohereRerank
from langchain_core.documents import Document
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM
from pydantic import SecretStr

TEXTS = ["Bath has Roman baths.", "Emma is a novel by Jane Austen.", "word " * 900]
QUESTION = "Who wrote Emma?"


@pytest.fixture(scope="module")
def retrieval(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    with serving(tmp_path_factory, "minilm-embedding", "minilm-reranker") as address:
        yield address


def nearest(query: list[float], vectors: list[list[float]]) -> int:
    closeness = [sum(a * b for a, b in zip(query, vector, strict=True)) for vector in vectors]
    return closeness.index(max(closeness))


def test_ollamas_chat_and_completion(url: str) -> None:
    chat = ChatOllama(
        model="smollm2-360m", base_url=url, temperature=0, validate_model_on_init=True
    )
    question = "What is the capital of France?"
    assert "Paris" in "".join(str(chunk.content) for chunk in chat.stream(question))
    assert "Paris" in OllamaLLM(model="smollm2-360m", base_url=url, temperature=0).invoke(question)
    schema = {
        "title": "City",
        "type": "object",
        "properties": {"city": {"enum": ["Paris"]}},
        "required": ["city"],
    }
    assert chat.with_structured_output(schema).invoke(question) == {"city": "Paris"}


def test_both_embedders_take_a_text_past_the_context(retrieval: str) -> None:
    ours = {"model": "minilm-embedding", "base_url": retrieval}
    for embedder in [
        OllamaEmbeddings.model_validate(ours),
        CohereEmbeddings.model_validate(ours | {"cohere_api_key": "none"}),
    ]:
        assert nearest(embedder.embed_query(QUESTION), embedder.embed_documents(TEXTS)) == 1


def test_coheres_reranker(retrieval: str) -> None:
    client = cohere.ClientV2("none", base_url=retrieval)
    reranker = CohereRerank(
        model="minilm-reranker", client=client, cohere_api_key=SecretStr("none"), top_n=1
    )
    [best] = reranker.compress_documents([Document(text) for text in TEXTS], QUESTION)
    assert best.page_content == TEXTS[1]
    assert 0.5 < best.metadata["relevance_score"] <= 1
    assert reranker.rerank(TEXTS, QUESTION, max_tokens_per_doc=4000)[0]["index"] == 1

//! `/v1/rerank`, as Jina and Cohere have it, or as Text Embeddings Inference does if it has `texts`.

use axum::Json;
use axum::http::Uri;
use serde::Deserialize;
use serde_json::{Value, json};

use super::app::{Shared, Task};
use super::body::Body;
use super::encoding::Vectors;
use super::{dialect, encoding, unsupported};
use crate::shared::protocol::{Embed, Error, PromptInput};

/// The query is read again with each document, so a small body could ask for endless work.
const MAX_QUERY_BYTES_IN_ALL: usize = 32 << 20;

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be a string, or an object with `text`")]
enum Document {
    Plain(String),
    Object { text: String },
}

pub async fn rerank(app: Shared, uri: Uri, mut body: Body) -> Result<Json<Value>, Error> {
    unsupported::refuse(&body)?;
    unsupported::refuse_field(&body, "truncation_direction", &[r#""right""#, r#""Right""#])?;
    let model = app.select_model(&mut body, Task::Rank).await?;
    let is_tei = body.has("texts") && !body.has("documents");
    let field = if is_tei { "texts" } else { "documents" };
    let query = body.require::<String>("query")?;
    let documents = body.require::<Vec<Document>>(field)?.into_iter();
    let documents: Vec<_> =
        documents.map(|(Document::Plain(text) | Document::Object { text })| text).collect();
    if query.len().saturating_mul(documents.len()) > MAX_QUERY_BYTES_IN_ALL {
        return Err(Error::invalid(
            "query",
            "its length times the count of documents may be at most 32 MiB",
        ));
    }
    let top_n = body.bounded("top_n", 1..=i64::MAX)?.map_or(usize::MAX, |count| count as usize);
    let echoes = body.flag(if is_tei { "return_text" } else { "return_documents" }, false)?;
    let is_cohere = uri.path().starts_with("/v2/");
    let is_raw = body.flag("raw_scores", !is_tei && !is_cohere)?;
    let normalises = body.flag("normalize", !is_raw)?;
    let max_document_tokens =
        body.bounded("max_tokens_per_doc", 1..=i64::MAX)?.map(|count| count as usize);
    // Cohere's clients rely on its cutting, and have no field to ask for that.
    let truncates = body.flag("truncate", max_document_tokens.is_some() || is_cohere)?;

    let texts =
        documents.iter().map(|text| PromptInput::Text { text: text.clone(), add_special: true });
    let embed = Embed {
        query: Some(query),
        truncates,
        max_document_tokens,
        ..encoding::of_texts(texts.collect(), field)
    };
    let Vectors { vectors, tokens } = encoding::encode(&app, &model, embed, None).await?;
    let is_logit = !app.info(&model).await?.scores_are_chances;
    let mut ranked: Vec<_> = vectors.iter().map(|vector| vector[0]).enumerate().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let result = |(index, score): (usize, f32)| {
        let score = if normalises && is_logit { 1.0 / (1.0 + (-score).exp()) } else { score };
        let text = &documents[index];
        match (is_tei, echoes) {
            (true, true) => json!({"index": index, "score": score, "text": text}),
            (true, false) => json!({"index": index, "score": score}),
            (false, true) => {
                json!({"index": index, "relevance_score": score, "document": {"text": text}})
            }
            (false, false) => json!({"index": index, "relevance_score": score}),
        }
    };
    let results: Value = ranked.into_iter().take(top_n).map(result).collect();
    Ok(Json(if is_tei {
        results
    } else {
        json!({
            "id": dialect::new_id("rerank-"),
            "object": "list",
            "model": model.name,
            "results": results,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        })
    }))
}

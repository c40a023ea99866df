//! `/v1/rerank`, as Jina and Cohere have it.

use axum::Json;
use serde::Deserialize;
use serde_json::{Value, json};

use super::app::Shared;
use super::body::Body;
use super::{dialect, generation};
use crate::shared::protocol::Error;

/// The query is read again with each document, so a small body could ask for endless work.
const MAX_QUERY_BYTES_IN_ALL: usize = 32 << 20;

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be a string, or an object with `text`")]
enum Document {
    Plain(String),
    Object { text: String },
}

pub async fn rerank(app: Shared, mut body: Body) -> Result<Json<Value>, Error> {
    let model = app.select_model(&mut body)?;
    let query = body.require::<String>("query")?;
    let documents = body.require::<Vec<Document>>("documents")?.into_iter();
    let documents: Vec<_> =
        documents.map(|(Document::Plain(text) | Document::Object { text })| text).collect();
    if query.len().saturating_mul(documents.len()) > MAX_QUERY_BYTES_IN_ALL {
        return Err(Error::invalid(
            "query",
            "its length times the count of documents may be at most 32 MiB",
        ));
    }
    if body.has("max_tokens_per_doc") {
        return Err(Error::invalid(
            "max_tokens_per_doc",
            "is not supported; `truncate: true` cuts a document to what fits",
        ));
    }
    let top_n = body.bounded("top_n", 1..=i64::MAX)?.map_or(usize::MAX, |count| count as usize);
    let echoes = body.flag("return_documents", false)?;
    let truncates = body.flag("truncate", false)?;
    let (scores, tokens) =
        generation::rank(&app, &model, query, documents.clone(), truncates).await?;

    let mut order: Vec<_> = (0..scores.len()).collect();
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let result = |index: usize| {
        let mut result = json!({"index": index, "relevance_score": scores[index]});
        if echoes {
            result["document"] = json!({"text": documents[index]});
        }
        result
    };
    Ok(Json(json!({
        "id": dialect::new_id("rerank-"),
        "object": "list",
        "model": model.name,
        "results": order.into_iter().take(top_n).map(result).collect::<Value>(),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    })))
}

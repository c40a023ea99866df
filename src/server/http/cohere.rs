//! Cohere's `/v1/embed` and `/v2/embed`.

use axum::Json;
use axum::http::Uri;
use serde_json::{Value, json};

use super::app::{Shared, Task};
use super::body::Body;
use super::encoding::Vectors;
use super::{dialect, encoding, fields, unsupported};
use crate::shared::protocol::{Embed, Error};

pub async fn embed(app: Shared, uri: Uri, mut body: Body) -> Result<Json<Value>, Error> {
    for field in ["images", "inputs", "max_tokens"] {
        unsupported::refuse_field(&body, field, &[])?;
    }
    unsupported::refuse_field(&body, "embedding_types", &[r#"["float"]"#])?;
    unsupported::refuse_field(&body, "truncate", &[r#""END""#, r#""NONE""#])?;
    let model = app.select_model(&mut body, Task::Embed).await?;
    let texts = body.peek("texts").clone();
    let truncates = body.peek("truncate") != "NONE";
    let dimensions = body.bounded("output_dimension", 1..=i64::MAX)?.map(|count| count as usize);
    let embed =
        Embed { truncates, ..encoding::of_texts(fields::prompts(&mut body, "texts")?, "texts") };
    let Vectors { vectors, tokens } =
        encoding::encode(&app, &model, embed, dimensions).await?.of_length_one();
    let (kind, embeddings) = match body.has("embedding_types") || uri.path().starts_with("/v2/") {
        true => ("embeddings_by_type", json!({"float": vectors})),
        false => ("embeddings_floats", json!(vectors)),
    };
    Ok(Json(json!({
        "id": dialect::new_id("embed-"),
        "response_type": kind,
        "embeddings": embeddings,
        "texts": texts,
        "meta": {"billed_units": {"input_tokens": tokens}},
    })))
}

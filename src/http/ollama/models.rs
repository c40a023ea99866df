//! `/api/tags`, `/api/ps`, `/api/show` and `/api/version`.

use std::time::{Duration, SystemTime};

use axum::Json;
use futures_util::future::join_all;
use serde_json::{Value, json};

use super::wire::{Details, Model, Models, Running, Shown};
use crate::http::app::Shared;
use crate::http::body::Body;
use crate::pool::Served;
use crate::protocol::Error;

/// Clients turn features on by Ollama's version, so this is the one whose API is spoken here.
const SPOKEN_VERSION: &str = "0.13.4";

pub async fn version() -> Json<Value> {
    Json(json!({"version": SPOKEN_VERSION, "longwick_version": env!("CARGO_PKG_VERSION")}))
}

pub async fn tags(app: Shared) -> Json<Models> {
    Json(Models { models: join_all(app.pool.models.iter().map(|model| describe(model))).await })
}

pub async fn loaded(app: Shared) -> Json<Models> {
    const NEVER: Duration = Duration::from_secs(100 * 365 * 86_400);
    let mut models = Vec::new();
    for model in &app.pool.models {
        let Some(info) = model.worker().and(model.info()) else { continue };
        let expiry = SystemTime::now() + app.pool.time_left(model).unwrap_or(NEVER).min(NEVER);
        let running = Running {
            size_vram: info.gpu_bytes,
            context_length: info.context_tokens,
            expires_at: timestamp(expiry),
        };
        models.push(Model {
            size: info.host_bytes + info.gpu_bytes,
            running: Some(running),
            ..describe(model).await
        });
    }
    Json(Models { models })
}

/// Editors ask this of every model when they start, so nothing is loaded for it. What only loading
/// tells for certain is taken from the header until then.
pub async fn show(app: Shared, mut body: Body) -> Result<Json<Shown>, Error> {
    let name = body.take::<String>("model")?.filter(|name| !name.is_empty()).or(body.take("name")?);
    let model = app.pool.find(name.as_deref())?;
    let (header, info) = (model.header().await, model.info());
    let template = model.settings.chat_template.as_ref().unwrap_or(&header.chat_template);
    let (generates, infills, thinks, context) = match &info {
        Some(info) => (info.generates, info.infills, info.thinks, info.context_tokens),
        None => (
            header.generates,
            header.infills,
            ["<think>", "[THINK]", "<|channel", "enable_thinking"]
                .iter()
                .any(|sign| template.contains(sign)),
            model.settings.ctx_size.unwrap_or(header.trained_context_tokens),
        ),
    };
    let abilities = [
        ("completion", generates),
        ("tools", generates),
        ("insert", infills),
        ("thinking", thinks),
        ("embedding", !generates),
    ];
    let (Model { modified_at, details, .. }, family) =
        (describe(model).await, &header.architecture);
    Ok(Json(Shown {
        modified_at,
        details,
        template: info.map_or_else(|| template.clone(), |info| info.chat_template.clone()),
        capabilities: abilities.into_iter().filter_map(|(name, has)| has.then_some(name)).collect(),
        model_info: json!({
            "general.architecture": family,
            "general.basename": model.name,
            "general.parameter_count": header.parameters,
            format!("{family}.context_length"): context,
            format!("{family}.embedding_length"): header.embedding_width,
        }),
    }))
}

async fn describe(model: &Served) -> Model {
    let files: Vec<_> =
        model.settings.weights.iter().filter_map(|part| part.metadata().ok()).collect();
    let modified = files
        .iter()
        .filter_map(|file| file.modified().ok())
        .max()
        .unwrap_or(SystemTime::UNIX_EPOCH);
    let size: u64 = files.iter().map(|file| file.len()).sum();
    let header = model.header().await;
    let parameter_size = match header.parameters {
        0 => String::new(),
        count @ ..1_000_000_000 => format!("{:.0}M", count as f64 / 1e6),
        count => format!("{:.1}B", count as f64 / 1e9),
    };
    Model {
        name: model.name.clone(),
        model: model.name.clone(),
        modified_at: timestamp(modified),
        size,
        // Clients use it only to tell models apart.
        digest: blake3::hash(format!("{} {size} {modified:?}", model.name).as_bytes()).to_string(),
        details: Details {
            parent_model: "",
            format: "gguf",
            family: header.architecture.clone(),
            families: [header.architecture.clone()],
            parameter_size,
            quantization_level: header.quantization.clone(),
        },
        running: None,
    }
}

fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

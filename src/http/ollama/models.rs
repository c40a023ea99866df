//! `/api/tags`, `/api/ps`, `/api/show` and `/api/version`.

use std::time::{Duration, SystemTime};

use axum::Json;
use serde_json::{Value, json};

use crate::http::body::Body;
use crate::http::{Shared, merge};
use crate::pool::Served;
use crate::protocol::Error;

/// Clients turn features on by Ollama's version, so this is the one whose API is spoken here.
const SPOKEN_VERSION: &str = "0.12.0";

pub async fn version() -> Json<Value> {
    Json(json!({"version": SPOKEN_VERSION, "longwick_version": env!("CARGO_PKG_VERSION")}))
}

pub async fn tags(app: Shared) -> Json<Value> {
    Json(json!({"models": app.pool.models.iter().map(|model| describe(model)).collect::<Value>()}))
}

pub async fn loaded(app: Shared) -> Json<Value> {
    const NEVER: Duration = Duration::from_secs(100 * 365 * 86_400);
    let running = app.pool.models.iter().filter_map(|model| {
        let (info, mut entry) = (model.worker().and(model.info())?, describe(model));
        let expiry = SystemTime::now()
            + app.pool.unload_after.unwrap_or(NEVER).saturating_sub(model.idle_time());
        merge(
            &mut entry,
            json!({"size": info.host_bytes + info.gpu_bytes, "size_vram": info.gpu_bytes,
            "context_length": info.context_tokens, "expires_at": timestamp(expiry)}),
        );
        Some(entry)
    });
    Json(json!({"models": running.collect::<Value>()}))
}

/// The model is loaded for this if it never has been.
pub async fn show(app: Shared, mut body: Body) -> Result<Json<Value>, Error> {
    let model = app.model(&mut body)?;
    let info = app.info(&model).await?;
    let abilities = [
        ("completion", info.generates),
        ("tools", info.generates),
        ("insert", info.infills),
        ("thinking", info.thinks),
        ("embedding", !info.generates),
    ];
    let (described, family) = (describe(&model), &info.architecture);
    Ok(Json(json!({
        "modified_at": described["modified_at"],
        "details": described["details"],
        "template": info.chat_template,
        "capabilities": abilities.into_iter().filter_map(|(name, has)| has.then_some(name)).collect::<Value>(),
        "model_info": {
            "general.architecture": family,
            "general.basename": model.name,
            "general.parameter_count": info.parameters,
            format!("{family}.context_length"): info.context_tokens,
            format!("{family}.embedding_length"): info.embedding_width,
        },
    })))
}

fn describe(model: &Served) -> Value {
    let files: Vec<_> =
        model.settings.weights.iter().filter_map(|part| part.metadata().ok()).collect();
    let modified = files
        .iter()
        .filter_map(|file| file.modified().ok())
        .max()
        .unwrap_or(SystemTime::UNIX_EPOCH);
    let size: u64 = files.iter().map(|file| file.len()).sum();
    let info = model.info().unwrap_or_default();
    let parameters = match info.parameters {
        0 => String::new(),
        count @ ..1_000_000_000 => format!("{:.0}M", count as f64 / 1e6),
        count => format!("{:.1}B", count as f64 / 1e9),
    };
    json!({
        "name": model.name,
        "model": model.name,
        "modified_at": timestamp(modified),
        "size": size,
        // Clients use it only to tell models apart.
        "digest": blake3::hash(format!("{} {size} {modified:?}", model.name).as_bytes()).to_hex().as_str(),
        "details": {"format": "gguf", "family": info.architecture, "families": [info.architecture], "parameter_size": parameters},
    })
}

fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

//! A JSON body, read field by field so that every error names its field.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::App;
use crate::protocol::{Error, ErrorKind};

pub const LIMIT: usize = 32 << 20;

/// Fields that nobody asks for are ignored, and null counts as absent.
pub struct Body(Map<String, Value>);

impl FromRequest<Arc<App>> for Body {
    type Rejection = Error;

    /// The content type is not checked, since `curl -d` sends the wrong one.
    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, Error> {
        let read =
            tokio::time::timeout(app.options.client_timeout, Bytes::from_request(request, app));
        let read = read.await.map_err(|_| {
            Error::new(ErrorKind::TooSlow, "the body did not arrive within --client-timeout")
        })?;
        let bytes = read.map_err(|rejection| match rejection.status() {
            StatusCode::PAYLOAD_TOO_LARGE => Error::new(
                ErrorKind::TooLarge,
                format!("the body is over the limit of {} MiB", LIMIT >> 20),
            ),
            _ => Error::invalid("body", rejection.body_text()),
        })?;
        let mut json = serde_json::Deserializer::from_slice(
            bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes),
        );
        let broken = |field: &str, error| Error::invalid(field, format!("not valid JSON: {error}"));
        let value = serde_path_to_error::deserialize(&mut json).map_err(|error| {
            let path = error.path().to_string();
            let field = path.trim_end_matches(['.', '?']);
            broken(if field.is_empty() { "body" } else { field }, error.into_inner())
        })?;
        json.end().map_err(|error| broken("body", error))?;
        match value {
            Value::Object(fields) => Ok(Self(fields)),
            _ => Err(Error::invalid("body", "must be a JSON object")),
        }
    }
}

impl Body {
    pub fn take<T: DeserializeOwned>(&mut self, field: &str) -> Result<Option<T>, Error> {
        let Some(value) = self.0.swap_remove(field).filter(|value| !value.is_null()) else {
            return Ok(None);
        };
        serde_path_to_error::deserialize(value).map(Some).map_err(|error| {
            let inner = error.path().to_string();
            let path = match inner.as_str() {
                "." => field.to_owned(),
                _ if inner.starts_with('[') => format!("{field}{inner}"),
                _ => format!("{field}.{inner}"),
            };
            Error::invalid(&path, error.inner())
        })
    }

    /// Null if it is absent.
    pub fn value(&mut self, field: &str) -> Value {
        self.0.swap_remove(field).unwrap_or_default()
    }

    pub fn set(&mut self, field: &str, value: Value) {
        self.0.insert(field.to_owned(), value);
    }

    /// Lets the fields of the object in `field` be read as if they stood beside it.
    pub fn flatten(&mut self, field: &str) -> Result<(), Error> {
        let inner: Option<Map<_, _>> = self.take(field)?;
        self.0.extend(inner.unwrap_or_default());
        Ok(())
    }

    pub fn has(&self, field: &str) -> bool {
        self.0.get(field).is_some_and(|value| !value.is_null())
    }

    pub fn require<T: DeserializeOwned>(&mut self, field: &str) -> Result<T, Error> {
        self.take(field)?.ok_or_else(|| Error::invalid(field, "is required"))
    }

    pub fn flag(&mut self, field: &str, default: bool) -> Result<bool, Error> {
        Ok(self.take(field)?.unwrap_or(default))
    }

    /// A whole number within `bounds`.
    pub fn bounded(
        &mut self,
        field: &str,
        bounds: std::ops::RangeInclusive<i64>,
    ) -> Result<Option<i64>, Error> {
        let Some(value) = self.take::<Value>(field)? else { return Ok(None) };
        // Some clients write every number as a float: 100.0, or 1e9.
        let whole = value
            .as_i64()
            .or(value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64));
        whole.filter(|number| bounds.contains(number)).map(Some).ok_or_else(|| {
            let bound = match *bounds.end() {
                i64::MAX => format!("of at least {}", bounds.start()),
                end => format!("from {} to {end}", bounds.start()),
            };
            Error::invalid(
                field,
                format!("must be a whole number {bound}, but is {:.40}", value.to_string()),
            )
        })
    }
}

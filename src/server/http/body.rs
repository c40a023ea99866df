//! A JSON body, read field by field so that every error names its field.

use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{FromRef, FromRequest, Request};
use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{caller, retention};
use crate::shared::protocol::{Error, ErrorKind};

pub const LIMIT: usize = 32 << 20;

/// Null counts as absent.
pub struct Body {
    fields: Map<String, Value>,
    /// The selected model accepts images.
    pub may_have_images: bool,
    pub retention: Duration,
}

/// How long a client may take over sending one.
pub struct Timeout(pub Duration);

impl<S: Send + Sync> FromRequest<S> for Body
where
    Timeout: FromRef<S>,
{
    type Rejection = Error;

    /// The content type is not checked, since `curl -d` sends the wrong one.
    async fn from_request(request: Request, state: &S) -> Result<Self, Error> {
        let read =
            tokio::time::timeout(Timeout::from_ref(state).0, Bytes::from_request(request, state));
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
        let mut bytes = Vec::from(bytes);
        replace_lone_surrogates(&mut bytes);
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
        let Value::Object(fields) = value else {
            return Err(Error::invalid("body", "must be a JSON object"));
        };
        let mut body = Self::from(fields);
        // Ollama's clients can add a field only among the options.
        let option = body.peek("options")["cache_salt"].as_str().map(String::from);
        body.take::<String>("cache_salt")?.or(option).inspect(|salt| caller::add_salt(salt));
        body.retention = retention::read(&body.fields)?;
        Ok(body)
    }
}

impl From<Map<String, Value>> for Body {
    fn from(fields: Map<String, Value>) -> Self {
        Self { fields, may_have_images: false, retention: Duration::ZERO }
    }
}

/// JavaScript writes half a character as such an escape when it has cut a string, and the text then
/// comes back at every turn. serde_json refuses it.
fn replace_lone_surrogates(json: &mut [u8]) {
    let unit = |json: &[u8], at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while let Some(gap) = json.get(at..).and_then(|rest| memchr::memchr(b'\\', rest)) {
        at += gap;
        match (unit(json, at), unit(json, at + 6)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => at += 6,
            (Some(0xd800..0xe000), _) => json[at..at + 6].copy_from_slice(b"\\ufffd"),
            _ => {}
        }
        at += 2;
    }
}

impl Body {
    pub fn take<T: DeserializeOwned>(&mut self, field: &str) -> Result<Option<T>, Error> {
        let Some(value) = self.fields.swap_remove(field).filter(|value| !value.is_null()) else {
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

    /// Removes a field from the body. An absent one is null.
    pub fn take_value(&mut self, field: &str) -> Value {
        self.fields.swap_remove(field).unwrap_or_default()
    }

    /// The same, but it stays to be read again.
    pub fn peek(&self, field: &str) -> &Value {
        self.fields.get(field).unwrap_or(&Value::Null)
    }

    pub fn set(&mut self, field: &str, value: Value) {
        self.fields.insert(field.to_owned(), value);
    }

    /// Lets the fields of the object in `field` be read as if they stood beside it.
    pub fn flatten(&mut self, field: &str) -> Result<(), Error> {
        let inner: Option<Map<_, _>> = self.take(field)?;
        self.fields.extend(inner.unwrap_or_default());
        Ok(())
    }

    pub fn has(&self, field: &str) -> bool {
        self.fields.get(field).is_some_and(|value| !value.is_null())
    }

    pub fn require<T: DeserializeOwned>(&mut self, field: &str) -> Result<T, Error> {
        self.take(field)?.ok_or_else(|| Error::invalid(field, "is required"))
    }

    pub fn flag(&mut self, field: &str, default: bool) -> Result<bool, Error> {
        Ok(self.take(field)?.unwrap_or(default))
    }

    /// A count, of which -1 means as many as there are.
    pub fn count_or_all(&mut self, field: &str) -> Result<Option<usize>, Error> {
        Ok(self.bounded(field, -1..=i64::MAX)?.map(|count| count.try_into().unwrap_or(usize::MAX)))
    }

    pub fn count(&mut self, field: &str, max: i64) -> Result<Option<usize>, Error> {
        Ok(self.bounded(field, 0..=max)?.map(|count| count as usize))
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

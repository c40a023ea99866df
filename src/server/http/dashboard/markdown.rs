//! `/markdown`: a reply as CommonMark reads it, for the page to draw.
//!
//! The answer is a flat list of steps, and never HTML, so that a model's text can only become text.

use axum::Json;
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag};
use serde::Serialize;

use crate::server::http::body::Body;
use crate::shared::protocol::{Error, ErrorKind};

const MAX_BYTES: usize = 2 << 20;

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Step {
    /// An element, with a list's first number, a link's address or the language of some code.
    Open(&'static str, Option<String>),
    Text(String),
    Close,
}

pub async fn render(mut body: Body) -> Result<Json<Vec<Step>>, Error> {
    let text: String = body.require("text")?;
    if text.len() > MAX_BYTES {
        return Err(Error::invalid("text", "may have at most 2 MiB"));
    }
    let read = move || {
        let events = Parser::new_ext(&text, Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH);
        events.flat_map(steps).collect()
    };
    let steps = tokio::task::spawn_blocking(read).await;
    steps.map(Json).map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))
}

fn steps(event: Event) -> Vec<Step> {
    match event {
        Event::Start(tag) => vec![open(tag)],
        Event::End(_) => vec![Step::Close],
        Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => {
            vec![Step::Text(text.into_string())]
        }
        Event::Code(code) => {
            vec![Step::Open("code", None), Step::Text(code.into_string()), Step::Close]
        }
        Event::SoftBreak | Event::HardBreak => vec![Step::Open("br", None), Step::Close],
        Event::Rule => vec![Step::Open("hr", None), Step::Close],
        _ => Vec::new(),
    }
}

fn open(tag: Tag) -> Step {
    let name = match tag {
        Tag::CodeBlock(CodeBlockKind::Fenced(language)) => {
            return Step::Open("pre", Some(language.into_string()));
        }
        Tag::List(Some(first)) => return Step::Open("ol", Some(first.to_string())),
        // An image is not fetched.
        Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. } => {
            return Step::Open("a", Some(dest_url.into_string()));
        }
        // The page's own headings are the first two.
        Tag::Heading { level, .. } => ["h3", "h4", "h5", "h6"][(level as usize - 1).min(3)],
        Tag::Paragraph | Tag::HtmlBlock => "p",
        Tag::BlockQuote(_) => "blockquote",
        Tag::CodeBlock(_) => "pre",
        Tag::List(None) => "ul",
        Tag::Item => "li",
        Tag::Table(_) => "table",
        Tag::TableHead => "thead",
        Tag::TableRow => "tr",
        Tag::TableCell => "td",
        Tag::Emphasis => "em",
        Tag::Strong => "strong",
        Tag::Strikethrough => "s",
        _ => "span",
    };
    Step::Open(name, None)
}

//! A query with a document, as a reranker reads them.

use tracing::warn;

use crate::shared::llama::Passage;
use crate::shared::protocol::Token;

pub struct Pair {
    /// Up to the document's end.
    pub tokens: Vec<Token>,
    pub document_start: usize,
    pub close: Vec<Token>,
}

impl Pair {
    /// With the document cut to keep either limit, if there is one. The query is never cut.
    pub fn within(
        self,
        for_document: Option<usize>,
        for_all: Option<usize>,
        name: &str,
    ) -> Passage {
        let Self { mut tokens, document_start, close } = self;
        let length = tokens.len().saturating_sub(document_start);
        let room = for_all.map(|all| all.saturating_sub(document_start + close.len()));
        if let Some(most) = for_document.into_iter().chain(room).min().filter(|&most| most < length)
        {
            warn_of_cut(name, length, most);
            tokens.truncate(document_start + most);
        }
        Passage { tokens: [tokens, close].concat(), document_start: Some(document_start) }
    }
}

pub fn warn_of_cut(name: &str, from: usize, to: usize) {
    warn!("cutting {name} from {from} tokens to {to}");
}

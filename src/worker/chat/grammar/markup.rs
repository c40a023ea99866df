//! Rules for a format's markup, and for the space within it.

use super::lark::{Lark, NOTHING, escaped, literal};
use super::strings::delimited;
use crate::shared::protocol::Token;
use crate::worker::chat::parser::{LONGEST_WORD, Part, first_byte};

const SPACE: &str = r"/[ \t\r\n]{1,40}/";

pub struct Writer<'a> {
    pub lark: Lark,
    /// It allows only the layout that the template has, so that most markup is certain.
    pub is_usual: bool,
    /// The tokens that open and close strings, which the grammar tells from their spellings.
    pub delimiters: &'a [(String, Token)],
}

/// What fills a pattern's holes.
#[derive(Clone, Copy, Default)]
pub struct Filling<'a> {
    /// A terminal.
    pub name: &'a str,
    pub key: Key<'a>,
}

#[derive(Clone, Copy)]
pub enum Key<'a> {
    Listed(&'a str),
    /// Any but these.
    Other(&'a [&'a str]),
}

impl Default for Key<'_> {
    fn default() -> Self {
        Self::Other(&[])
    }
}

impl Writer<'_> {
    /// `usual` is what the template writes there.
    pub fn space(&mut self, usual: &str) -> String {
        match self.is_usual {
            true => literal(usual),
            false => format!("{}?", self.lark.terminal(SPACE)),
        }
    }

    pub fn parts(&mut self, parts: &[Part], filling: Filling) -> String {
        let mut items = vec![NOTHING.to_owned()];
        let mut rest = parts;
        while let [part, later @ ..] = rest {
            rest = later;
            items.push(match part {
                Part::Text(text) => literal(text),
                Part::Marker { text, .. } => self.marker(text),
                Part::Space(usual) => self.space(usual),
                Part::Name => filling.name.into(),
                Part::Key => {
                    // The lexer cannot go back, so a key and its end must be one terminal.
                    let end = later.first().and_then(Part::literal);
                    let end = end.filter(|end| self.token_for(end).is_none());
                    rest = &later[usize::from(end.is_some())..];
                    self.bare_key(filling.key, first_byte(later), end.unwrap_or_default())
                }
                Part::Id if self.is_usual => "/[a-zA-Z0-9]{9}/".into(),
                Part::Id => "/[a-zA-Z0-9_-]{1,64}/".into(),
                Part::Index | Part::Any => "/[0-9]{1,4}/".into(),
            });
        }
        self.lark.rule(items.join(" "))
    }

    /// A key without quotes, and then `end`. The parser ends one that is not listed at the byte `stop`.
    pub fn bare_key(&mut self, key: Key, stop: Option<u8>, end: &str) -> String {
        let listed = match key {
            Key::Listed(key) => return literal(&[key, end].concat()),
            Key::Other(listed) => listed,
        };
        let stop = escaped(&String::from_utf8_lossy(stop.as_slice()));
        // These would be a drift into another notation. A character takes up to four bytes.
        let inner = format!(r#"[^\x00-\x1f<>{{}}()=,"'{stop}]"#);
        let short = format!("/.{{1,{}}}/ | /[ -~]{{1,{LONGEST_WORD}}}/", LONGEST_WORD / 4);
        let any = format!("/{inner}+/ & ({short}) & /[^ ](.*[^ ])?/");
        let listed = listed.iter().map(|key| format!(" & ~{}", literal(key)));
        self.lark.terminal(format!("({any}{}) {}", listed.collect::<String>(), literal(end)))
    }

    /// Bare `text` between two markers. After the one's token, only the other's token ends it.
    pub fn between(&mut self, opening: &str, text: &str, closing: &str) -> String {
        let tokens = self.token_for(opening).zip(self.token_for(closing));
        let by_tokens = tokens
            .map(|(open, close)| format!("<[{open}]> {} <[{close}]>", self.lark.terminal(text)));
        let spelled = (!self.is_usual || tokens.is_none()).then(|| {
            format!("{} {}", literal(opening), self.lark.terminal(delimited(text, closing)))
        });
        self.lark.any_of(by_tokens.into_iter().chain(spelled))
    }

    fn marker(&self, text: &str) -> String {
        match self.token_for(text) {
            Some(token) if self.is_usual => format!("<[{token}]>"),
            Some(token) => format!("(<[{token}]> | {})", literal(text)),
            None => literal(text),
        }
    }

    fn token_for(&self, text: &str) -> Option<Token> {
        self.delimiters.iter().find(|(own, _)| own == text).map(|(_, token)| *token)
    }
}

//! The tokenizers of DNA models, whose tokens are single bases or k-mers: runs of a fixed number.
//!
//! llama.cpp lacks GENERator's, and its form of Carbon's keeps white space that the publisher's trims.

use crate::shared::protocol::Token;

/// A GGUF that has this is GENERator's.
pub const KMER_LENGTH_KEY: &str = "tokenizer.longwick.kmer_length";
/// In the order of both vocabularies.
const BASES: &[u8] = b"ATCG";
const CARBON_KMER_LENGTH: usize = 6;

pub(super) enum Dna {
    /// Evo2's, in which each byte is the token of its value.
    Bytes,
    /// The vocabulary is the tags, of which the first is `<oov>`, and then the k-mers.
    Generator { length: usize, tags: Vec<String> },
    /// After a vocabulary for text come `<dna>`, `</dna>`, `<oov>` and the k-mers.
    Carbon { open: Token },
}

/// In the order of their tokens.
pub fn kmers(length: usize) -> impl Iterator<Item = String> {
    let base = |index: usize, place: usize| char::from(BASES[(index >> (2 * place)) & 3]);
    (0..1 << (2 * length)).map(move |index| (0..length).rev().map(|at| base(index, at)).collect())
}

impl Dna {
    /// `texts` is the vocabulary. `None` if it is not laid out as either kind's.
    pub fn of(
        kind: &str,
        kmer_length: Option<usize>,
        texts: impl Fn() -> Vec<String>,
    ) -> Option<Self> {
        let length = kmer_length.or((kind == "hybriddna").then_some(CARBON_KMER_LENGTH))?;
        let mut texts = Some(length).filter(|length| (1..=10).contains(length)).map(|_| texts())?;
        let all: Vec<_> = kmers(length).collect();
        texts.truncate(texts.windows(all.len()).position(|run| run == all)?);
        match kmer_length {
            Some(length) => {
                (texts.first()? == "<oov>").then_some(Self::Generator { length, tags: texts })
            }
            None => (texts.last_chunk()? == &["<dna>", "</dna>", "<oov>"])
                .then(|| Self::Carbon { open: texts.len() as Token - 3 }),
        }
    }

    /// `words` tokenises what is not DNA.
    pub fn encode(&self, text: &str, words: impl Fn(&str) -> Vec<Token>) -> Vec<Token> {
        match self {
            Self::Bytes => text.bytes().map(Token::from).collect(),
            Self::Generator { length, tags } => encode_generator(text, *length, tags),
            Self::Carbon { open } => encode_carbon(text, *open, words),
        }
    }
}

/// Capitals go in runs of up to `length`. A run that is short or has an N, and any other character,
/// is `<oov>`.
fn encode_generator(mut text: &str, length: usize, tags: &[String]) -> Vec<Token> {
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        let capitals = text.bytes().take(length).take_while(u8::is_ascii_uppercase).count();
        let (token, bytes) = if capitals > 0 {
            let index = if capitals == length { index(&text.as_bytes()[..capitals]) } else { None };
            (index.map_or(0, |index| tags.len() + index), capitals)
        } else {
            let tag = tags.iter().position(|tag| !tag.is_empty() && text.starts_with(tag));
            tag.map_or((0, first.len_utf8()), |tag| (tag, tags[tag].len()))
        };
        tokens.push(token as Token);
        text = &text[bytes..];
    }
    tokens
}

/// DNA lies after `<dna>` or before `</dna>`, in either case of letters. A short last run is filled
/// with A, and one that has an N is `<oov>`.
fn encode_carbon(text: &str, open: Token, words: impl Fn(&str) -> Vec<Token>) -> Vec<Token> {
    let close = open + 1;
    let unknown = open + 2;
    let mut tokens = Vec::new();
    for part in text.split_inclusive("</dna>") {
        let closed = part.strip_suffix("</dna>");
        let sequence = match closed.unwrap_or(part).split_once("<dna>") {
            Some((before, sequence)) => {
                tokens.extend(words(before).into_iter().chain([open]));
                sequence
            }
            None if closed.is_some() => closed.unwrap_or_default(),
            None => return [tokens, words(part)].concat(),
        };
        let capital = |letter: char| u8::try_from(letter.to_ascii_uppercase()).unwrap_or(b'N');
        let mut bases: Vec<_> = sequence.trim().chars().map(capital).collect();
        bases.resize(bases.len().next_multiple_of(CARBON_KMER_LENGTH), b'A');
        let token = |run| index(run).map_or(unknown, |index| unknown + 1 + index as Token);
        tokens.extend(bases.chunks(CARBON_KMER_LENGTH).map(token).chain(closed.map(|_| close)));
    }
    tokens
}

fn index(run: &[u8]) -> Option<usize> {
    run.iter()
        .try_fold(0, |index, base| Some(4 * index + BASES.iter().position(|known| known == base)?))
}

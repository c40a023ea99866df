//! Whisper's tokens. Those of text come first, and the others lie at fixed distances from the end.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Result, ensure};

use crate::shared::protocol::Token;

const TIMESTAMPS: usize = 1501;
const ENGLISH_ONLY_SIZE: usize = 51_864;
const WITH_CANTONESE_SIZE: usize = 51_866;
/// Subtitles use these for what is not said, such as `[applause]` and a speaker's name.
const ANNOTATIONS: &str = r#"" # ( ) * + / : ; < = > @ [ \ ] ^ _ ` { | } ~ 「 」 『 』 << >> <<< >>> -- --- -( -[ (' (" (( )) ((( ))) [[ ]] {{ }} ♪♪ ♪♪♪"#;
const NOTES: &str = "♩ ♪ ♫ ♬ ♭ ♮ ♯";

pub struct Vocabulary {
    texts: Vec<Vec<u8>>,
    ids: HashMap<Vec<u8>, Token>,
    pub end: Token,
    pub start: Token,
    /// None for a model that knows only English.
    pub languages: Range<Token>,
    pub translate: Token,
    pub transcribe: Token,
    /// Opens a prompt.
    pub previous: Token,
    pub no_speech: Token,
    pub no_timestamps: Token,
    /// The first of them, for the start of a window.
    pub timestamps: Token,
    pub suppressed: Vec<Token>,
}

impl Vocabulary {
    /// Without a list of `suppressed` tokens, it is those of annotations.
    pub fn new(
        mut texts: Vec<Vec<u8>>,
        size: usize,
        suppressed: Option<Vec<Token>>,
    ) -> Result<Self> {
        let timestamps = size as Token - TIMESTAMPS as Token;
        let languages = timestamps - 6 - if size == WITH_CANTONESE_SIZE { 100 } else { 99 };
        let end = languages - 2;
        ensure!((256..=texts.len() as Token).contains(&end), "its vocabulary is not Whisper's");
        texts.truncate(end as usize);
        let mut vocabulary = Self {
            ids: texts.iter().cloned().zip(0..).collect(),
            texts,
            end,
            start: languages - 1,
            languages: languages..if size == ENGLISH_ONLY_SIZE {
                languages
            } else {
                timestamps - 6
            },
            translate: timestamps - 6,
            transcribe: timestamps - 5,
            previous: timestamps - 3,
            no_speech: timestamps - 2,
            no_timestamps: timestamps - 1,
            timestamps,
            suppressed: Vec::new(),
        };
        vocabulary.suppressed = suppressed.unwrap_or_else(|| vocabulary.annotations());
        vocabulary.suppressed.retain(|token| (0..end).contains(token));
        Ok(vocabulary)
    }

    /// Leaves out all but text.
    pub fn decode(&self, tokens: &[Token]) -> String {
        let bytes = tokens.iter().filter_map(|&token| self.texts.get(token as usize)).flatten();
        String::from_utf8_lossy(&Vec::from_iter(bytes.copied())).into_owned()
    }

    pub fn encode(&self, text: &str) -> Vec<Token> {
        words(text).flat_map(|word| self.merged(word.as_bytes())).collect()
    }

    /// Byte pairs are joined in the order of the tokens that they make.
    fn merged(&self, word: &[u8]) -> Vec<Token> {
        let mut cuts: Vec<_> = (0..=word.len()).collect();
        let joined = |cuts: &[usize], at: usize| {
            Some((*self.ids.get(&word[cuts[at - 1]..cuts[at + 1]])?, at))
        };
        while let Some((_, at)) = (1..cuts.len() - 1).filter_map(|at| joined(&cuts, at)).min() {
            cuts.remove(at);
        }
        cuts.windows(2).filter_map(|part| self.ids.get(&word[part[0]..part[1]]).copied()).collect()
    }

    fn annotations(&self) -> Vec<Token> {
        let spellings = |marks: &'static str| {
            marks.split(' ').flat_map(|mark| [mark.into(), format!(" {mark}")])
        };
        let whole = spellings(ANNOTATIONS).chain([" -".into(), " '".into()]);
        let whole = whole.filter_map(|mark: String| self.ids.get(mark.as_bytes()).copied());
        whole
            .chain(spellings(NOTES).filter_map(|note| self.encode(&note).first().copied()))
            .collect()
    }
}

/// As GPT-2 cuts a text: runs of letters, of digits or of other signs, each with one space before
/// it, and the endings of English contractions.
fn words(mut text: &str) -> impl Iterator<Item = &str> {
    let kind = |letter: char| (letter.is_alphabetic(), letter.is_numeric(), letter.is_whitespace());
    std::iter::from_fn(move || {
        let contraction = ["'s", "'t", "'re", "'ve", "'m", "'ll", "'d"]
            .into_iter()
            .find(|ending| text.starts_with(ending));
        let body = text
            .strip_prefix(' ')
            .filter(|body| body.starts_with(|next: char| !next.is_whitespace()));
        let body = body.unwrap_or(text);
        let first = body.chars().next()?;
        let mut rest = body.trim_start_matches(|letter| kind(letter) == kind(first));
        // The last of several spaces belongs to the next word.
        if !rest.is_empty()
            && text.len() - rest.len() > 1
            && text[..text.len() - rest.len()].ends_with(' ')
        {
            rest = &text[text.len() - rest.len() - 1..];
        }
        let word;
        (word, text) = text.split_at(contraction.map_or(text.len() - rest.len(), str::len));
        Some(word)
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_text_is_cut_as_gpt2_cuts_it() {
        let words: Vec<_> = super::words(" It's  Zoë,\n42x... ").collect();
        assert_eq!(words, [" It", "'s", " ", " Zoë", ",", "\n", "42", "x", "...", " "]);
    }
}

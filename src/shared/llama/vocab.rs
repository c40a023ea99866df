//! Text to tokens and back.

use llama_cpp_2::token::LlamaToken;
use llama_cpp_2::token_type::LlamaTokenAttr;
use llama_cpp_2::vocab::LlamaVocab;

use super::dna::Dna;
use crate::shared::protocol::Token;

pub struct Vocab<'model>(pub(super) LlamaVocab<'model>, pub(super) Option<&'model Dna>);

/// A token that the tokeniser looks for whole, such as `<|im_end|>` or `<think>`.
pub struct SpecialToken {
    pub token: Token,
    pub text: String,
    /// Plain text produces it too, unlike a control token.
    pub is_user_defined: bool,
    pub strips_left: bool,
    pub strips_right: bool,
}

/// The tokens that lay out a prompt for filling in the middle.
pub struct InfillMarks {
    pub prefix: Token,
    pub suffix: Token,
    pub middle: Token,
    pub repository: Option<Token>,
    pub file: Option<Token>,
}

impl Vocab<'_> {
    pub fn size(&self) -> usize {
        self.0.n_tokens() as usize
    }

    /// Tokenises raw text, in which control tokens may be spelled out.
    pub fn encode(&self, text: &str, add_special: bool) -> Vec<Token> {
        self.tokenize(text, add_special, true)
    }

    /// Tokenises text in which the spelling of a control token is just more text.
    pub fn encode_plain(&self, text: &str) -> Vec<Token> {
        self.tokenize(text, false, false)
    }

    /// Its tokens are counted off from the start of a sequence, so a text cannot be tokenised in parts.
    pub fn is_dna(&self) -> bool {
        self.1.is_some()
    }

    /// As `encode_plain`, but without the space that SentencePiece puts before a text.
    pub fn encode_inside(&self, text: &str) -> Vec<Token> {
        // No token joins this character to what follows it.
        const APART: &str = "\u{2}";
        let tokens = self.encode_plain(&format!("{APART}{text}"));
        match tokens.strip_prefix(&self.encode_plain(APART)[..]) {
            Some(inside) => inside.to_vec(),
            None => self.encode_plain(text),
        }
    }

    /// The exact text. llama.cpp's own function tidies the spaces before punctuation away.
    pub fn decode(&self, tokens: &[Token]) -> String {
        let mut text = Vec::new();
        tokens.iter().for_each(|&token| self.spell_into(token, &mut text));
        let is_added = text.starts_with(b" ") && self.adds_space();
        String::from_utf8_lossy(&text[usize::from(is_added)..]).into_owned()
    }

    fn adds_space(&self) -> bool {
        self.encode_plain("a").first().is_some_and(|&first| self.spelling(first).starts_with(b" "))
    }

    /// The bytes that a token stands for, with a control token spelled out.
    pub fn spelling(&self, token: Token) -> Vec<u8> {
        self.0.token_to_piece(self.checked(token), true, None)
    }

    pub fn spell_into(&self, token: Token, text: &mut Vec<u8>) {
        // The crate grows a full buffer by exactly one piece, which would copy it every time.
        text.reserve(256);
        self.0.token_to_piece_into(self.checked(token), text, true, None);
    }

    pub fn is_end(&self, token: Token) -> bool {
        self.0.is_eog(self.checked(token))
    }

    pub fn is_control(&self, token: Token) -> bool {
        self.0.is_control(self.checked(token))
    }

    /// The spellings of the tokens that begin, end and pad a text.
    pub fn boundaries(&self) -> [Option<String>; 3] {
        [self.0.bos(), self.0.eos(), self.0.pad()]
            .map(|token| present(token).map(|token| self.decode(&[token])))
    }

    /// What comes before a query, between it and a document, and after that. `kind` is the tokenizer's.
    pub fn pair_marks(&self, kind: &str) -> [Vec<Token>; 3] {
        let mut close = self.encode("", true);
        let open = Vec::from_iter(close.first().copied().filter(|&first| first == self.0.bos().0));
        close.drain(..open.len());
        // RoBERTa's kind closes the query and then parts the two, with the same token.
        let parts = match kind {
            "bert" => false,
            "t5" => true,
            _ => self.0.should_add_sep() && self.0.should_add_eos(),
        };
        let between =
            close.iter().copied().chain(present(self.0.sep()).filter(|_| parts)).collect();
        [open, between, close]
    }

    pub fn infill_marks(&self) -> Option<InfillMarks> {
        Some(InfillMarks {
            prefix: present(self.0.fim_pre())?,
            suffix: present(self.0.fim_suf())?,
            middle: present(self.0.fim_mid())?,
            repository: present(self.0.fim_rep()),
            file: present(self.0.fim_sep()),
        })
    }

    /// The token that must open every prompt, if the model has one.
    pub fn required_start(&self) -> Option<Token> {
        self.0.should_add_bos().then(|| self.0.bos().0)
    }

    /// The tokens that end a reply, with the usual one first.
    pub fn end_tokens(&self) -> Vec<Token> {
        let mut ends = ids(self.0.tokens().filter(|&token| self.0.is_eog(token)));
        ends.sort_by_key(|&token| token != self.0.eos().0);
        ends
    }

    /// The tokens that the model's publisher forbids it to produce.
    pub fn suppressed_tokens(&self) -> Vec<Token> {
        ids(self.0.suppress_tokens().iter().copied())
    }

    pub fn special_tokens(&self) -> Vec<SpecialToken> {
        let describe = |token: LlamaToken| {
            let attributes = self.0.attr(token);
            let is_user_defined = attributes.contains(LlamaTokenAttr::UserDefined);
            if !is_user_defined
                && !attributes.intersects(LlamaTokenAttr::Control | LlamaTokenAttr::Unknown)
            {
                return None;
            }
            let text = Some(self.text(token.0)).filter(|text| !text.is_empty())?;
            Some(SpecialToken {
                token: token.0,
                is_user_defined,
                text: text.to_owned(),
                strips_left: attributes.contains(LlamaTokenAttr::LStrip),
                strips_right: attributes.contains(LlamaTokenAttr::RStrip),
            })
        };
        self.0.tokens().filter_map(describe).collect()
    }

    /// As the file has it.
    pub(super) fn text(&self, token: Token) -> &str {
        self.0.text(self.checked(token)).and_then(|text| text.to_str().ok()).unwrap_or_default()
    }

    fn tokenize(&self, text: &str, add_special: bool, parse_special: bool) -> Vec<Token> {
        let words = |text: &str, add_special| {
            ids(self.0.tokenize(text.as_bytes(), add_special, parse_special))
        };
        match self.1 {
            Some(dna) => {
                [words("", add_special), dna.encode(text, |text| words(text, false))].concat()
            }
            None => words(text, add_special),
        }
    }

    fn checked(&self, token: Token) -> LlamaToken {
        assert!((0..self.0.n_tokens()).contains(&token), "token {token} was not validated");
        LlamaToken(token)
    }
}

fn ids(tokens: impl IntoIterator<Item = LlamaToken>) -> Vec<Token> {
    tokens.into_iter().map(|token| token.0).collect()
}

fn present(token: LlamaToken) -> Option<Token> {
    (token.0 >= 0).then_some(token.0)
}

//! Logprobs in the shapes of OpenAI's chat, of its text completions, and of vLLM's prompts.

use serde::{Serialize, Serializer};

use crate::shared::protocol::{Logprob, Token, TokenLogprobs};

/// The Responses dialect, Ollama and llama-server have this shape too.
#[derive(Clone, Serialize)]
pub struct ChatToken {
    #[serde(flatten)]
    chosen: Candidate,
    top_logprobs: Vec<Candidate>,
}

#[derive(Clone, Serialize)]
struct Candidate {
    id: Token,
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Logprobs {
    Chat {
        content: Vec<ChatToken>,
        refusal: (),
    },
    Text {
        text_offset: Vec<usize>,
        tokens: Vec<String>,
        token_logprobs: Vec<Option<f32>>,
        top_logprobs: Vec<Option<Object<String, f32>>>,
    },
}

/// By id, with the prompt's own token first. The first token of a prompt has none.
pub type PromptToken = Option<Object<Token, Ranked>>;

/// A JSON object that takes a tenth of the memory of a map, since a reply may hold thousands.
pub struct Object<K, V>(Box<[(K, V)]>);

#[derive(Serialize)]
pub struct Ranked {
    logprob: f32,
    rank: u32,
    decoded_token: Box<str>,
}

/// Of equal keys, the first counts.
impl<K: PartialEq, V> FromIterator<(K, V)> for Object<K, V> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let mut distinct: Vec<(K, V)> = Vec::new();
        for (key, value) in pairs {
            if distinct.iter().all(|(known, _)| *known != key) {
                distinct.push((key, value));
            }
        }
        Self(distinct.into())
    }
}

impl<K: Serialize, V: Serialize> Serialize for Object<K, V> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

impl From<&TokenLogprobs> for ChatToken {
    fn from(token: &TokenLogprobs) -> Self {
        let describe = |token: &Logprob| Candidate {
            id: token.token,
            token: spell(token),
            logprob: token.logprob,
            bytes: token.bytes.clone(),
        };
        Self {
            chosen: describe(&token.chosen),
            top_logprobs: token.top.iter().map(describe).collect(),
        }
    }
}

impl Logprobs {
    pub fn of_chat(tokens: &[TokenLogprobs]) -> Self {
        Self::Chat { content: tokens.iter().map(ChatToken::from).collect(), refusal: () }
    }

    /// `offset` counts the characters of all tokens so far.
    pub fn of_text(tokens: &[TokenLogprobs], count: usize, offset: &mut usize) -> Self {
        let alternatives = |token: &TokenLogprobs| {
            let all = token.top.iter().take(count).chain([&token.chosen]);
            (token.rank > 0).then(|| all.map(|token| (spell(token), token.logprob)).collect())
        };
        let offsets = tokens.iter().map(|token| {
            let is_character_start = |byte: &&u8| !(0x80..0xc0).contains(*byte);
            let characters = token.chosen.bytes.iter().filter(is_character_start).count();
            std::mem::replace(offset, *offset + characters)
        });
        Self::Text {
            text_offset: offsets.collect(),
            tokens: tokens.iter().map(|token| spell(&token.chosen)).collect(),
            token_logprobs: tokens
                .iter()
                .map(|token| (token.rank > 0).then_some(token.chosen.logprob))
                .collect(),
            top_logprobs: tokens.iter().map(alternatives).collect(),
        }
    }
}

pub fn of_prompt_token(token: &TokenLogprobs, count: usize) -> PromptToken {
    let describe = |(token, rank): (&Logprob, usize)| {
        let decoded_token = spell(token).into();
        (token.token, Ranked { logprob: token.logprob, rank: rank as u32, decoded_token })
    };
    let all = [(&token.chosen, token.rank)].into_iter().chain(token.top.iter().zip(1..=count));
    (token.rank > 0).then(|| all.map(describe).collect())
}

/// Part of a character is written as OpenAI writes it, so that two tokens never look alike.
fn spell(token: &Logprob) -> String {
    String::from_utf8(token.bytes.clone())
        .unwrap_or_else(|_| format!("bytes:{}", token.bytes.escape_ascii()))
}

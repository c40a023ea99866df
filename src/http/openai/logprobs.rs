//! Logprobs in the shapes of OpenAI's chat, of its text completions, and of vLLM's prompts.

use serde_json::{Map, Value, json};

use crate::protocol::{Logprob, TokenLogprobs};

/// Part of a character is written as OpenAI writes it, so that two tokens never look alike.
fn spell(token: &Logprob) -> String {
    String::from_utf8(token.bytes.clone())
        .unwrap_or_else(|_| format!("bytes:{}", token.bytes.escape_ascii()))
}

pub fn of_chat(tokens: &[TokenLogprobs]) -> Value {
    let describe = |token: &Logprob| json!({"id": token.token, "token": spell(token), "logprob": token.logprob, "bytes": token.bytes});
    let entry = |token: &TokenLogprobs| {
        let mut entry = describe(&token.chosen);
        entry["top_logprobs"] = token.top.iter().map(describe).collect();
        entry
    };
    json!({"content": tokens.iter().map(entry).collect::<Value>()})
}

/// `offset` counts the characters of all tokens so far.
pub fn of_text(tokens: &[TokenLogprobs], count: usize, offset: &mut usize) -> Value {
    let alternatives = |token: &TokenLogprobs| {
        let all = token.top.iter().take(count).chain([&token.chosen]);
        (token.rank > 0)
            .then(|| all.map(|token| (spell(token), token.logprob.into())).collect::<Map<_, _>>())
    };
    let offsets = tokens.iter().map(|token| {
        let is_character_start = |byte: &&u8| !(0x80..0xc0).contains(*byte);
        let characters = token.chosen.bytes.iter().filter(is_character_start).count();
        std::mem::replace(offset, *offset + characters)
    });
    json!({
        "text_offset": offsets.collect::<Value>(),
        "tokens": tokens.iter().map(|token| spell(&token.chosen)).collect::<Value>(),
        "token_logprobs": tokens.iter().map(|token| (token.rank > 0).then_some(token.chosen.logprob)).collect::<Value>(),
        "top_logprobs": tokens.iter().map(alternatives).collect::<Value>(),
    })
}

pub fn of_prompt_token(token: &TokenLogprobs, count: usize) -> Value {
    let describe = |(token, rank): (&Logprob, usize)| {
        (
            token.token.to_string(),
            json!({"logprob": token.logprob, "rank": rank, "decoded_token": spell(token)}),
        )
    };
    let all = [(&token.chosen, token.rank)].into_iter().chain(token.top.iter().zip(1..=count));
    json!((token.rank > 0).then(|| all.map(describe).collect::<Map<_, _>>()))
}

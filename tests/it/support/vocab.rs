//! The tiny models' vocabulary: three control tokens, a token for each byte, and one merge.

use super::gguf::Value;

pub const CONTROLS: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];
pub const END: usize = 2;
pub const MERGE: &str = "Q Z";
pub const SIZE: usize = CONTROLS.len() + 256 + 1;

pub const TEMPLATE: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n\
    {{ message.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

pub fn token(byte: u8) -> usize {
    CONTROLS.len() + usize::from(byte)
}

/// Every token's name, with `extra` ones at the end that no text is tokenised to.
pub fn names(extra: &[Vec<u8>]) -> Vec<String> {
    let bytes = (0..=255).map(|byte| spell(&[byte]));
    let rest = bytes.chain([MERGE.replace(' ', "")]).chain(extra.iter().map(|piece| spell(piece)));
    CONTROLS.map(String::from).into_iter().chain(rest).collect()
}

pub fn metadata(extra: &[Vec<u8>]) -> Vec<(String, Value)> {
    let names = names(extra);
    let kind = |token| Value::I32(if token < CONTROLS.len() { 3 } else { 1 });
    let fields = [
        ("ggml.model", Value::Text("gpt2".into())),
        ("ggml.pre", Value::Text("smollm".into())),
        ("ggml.token_type", Value::List((0..names.len()).map(kind).collect())),
        ("ggml.tokens", Value::List(names.into_iter().map(Value::Text).collect())),
        ("ggml.merges", Value::List(vec![Value::Text(MERGE.into())])),
        ("ggml.bos_token_id", Value::U32(1)),
        ("ggml.eos_token_id", Value::U32(END as u32)),
        ("ggml.add_bos_token", Value::Bool(false)),
        ("chat_template", Value::Text(TEMPLATE.into())),
    ];
    fields.map(|(key, value)| (format!("tokenizer.{key}"), value)).into()
}

/// GPT-2's alphabet, in which the bytes that do not print stand after 255.
fn spell(bytes: &[u8]) -> String {
    let prints = |byte: &u8| matches!(byte, 33..=126 | 161..=172 | 174..=255);
    let letter = |&byte: &u8| match prints(&byte) {
        true => char::from(byte),
        false => char::from_u32(256 + (0..byte).filter(|b| !prints(b)).count() as u32).unwrap(),
    };
    bytes.iter().map(letter).collect()
}

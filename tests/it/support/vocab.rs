//! The tiny models' vocabulary: three control tokens, a token for each byte, and one merge. A
//! model may add pieces of a script, and a chat family's markup.

use super::gguf::Value;
use super::templates::ChatFamily;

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

/// The names of a model's tokens, without any twice.
pub fn names_with(script: &[Vec<u8>], family: Option<&ChatFamily>) -> Vec<String> {
    let markup: Vec<_> = family.into_iter().flat_map(ChatFamily::markup).cloned().collect();
    let is_new = |piece: &&Vec<u8>| {
        piece.len() > 1 && !markup.iter().any(|token| token.as_bytes() == *piece)
    };
    let mut names = names(&script.iter().filter(is_new).cloned().collect::<Vec<_>>());
    names.extend(markup.into_iter().filter(|token| !CONTROLS.contains(&token.as_str())));
    names
}

/// The token for each piece of a script, and then the end.
pub fn script_tokens(script: &[Vec<u8>], family: Option<&ChatFamily>) -> Vec<usize> {
    let names = names_with(script, family);
    let find = |piece: &[u8]| {
        names.iter().position(|name| name.as_bytes() == piece || *name == spell(piece))
    };
    let end = family.map_or(CONTROLS[END], |family| &family.eos);
    script
        .iter()
        .map(Vec::as_slice)
        .chain([end.as_bytes()])
        .map(|piece| find(piece).unwrap())
        .collect()
}

pub fn metadata(
    script: &[Vec<u8>],
    family: Option<&ChatFamily>,
    splitter: &str,
) -> Vec<(String, Value)> {
    let names = names_with(script, family);
    let plain =
        ChatFamily { bos: CONTROLS[1].into(), eos: CONTROLS[END].into(), ..ChatFamily::default() };
    let family = family.unwrap_or(&plain);
    let id =
        |name: &String| Value::U32(names.iter().position(|other| other == name).unwrap() as u32);
    let kind = |token: usize| match &names[token] {
        name if token < CONTROLS.len() || family.control.contains(name) => Value::I32(3),
        name if family.user_defined.contains(name) => Value::I32(4),
        _ => Value::I32(1),
    };
    let ends = [("ggml.eot_token_id", &family.eot), ("ggml.eom_token_id", &family.eom)];
    let ends = ends.into_iter().filter_map(|(key, name)| Some((key, id(name.as_ref()?))));
    let fields = [
        ("ggml.model", Value::Text("gpt2".into())),
        ("ggml.pre", Value::Text(splitter.into())),
        ("ggml.token_type", Value::List((0..names.len()).map(kind).collect())),
        ("ggml.tokens", Value::List(names.iter().cloned().map(Value::Text).collect())),
        ("ggml.merges", Value::List(vec![Value::Text(MERGE.into())])),
        ("ggml.bos_token_id", id(&family.bos)),
        ("ggml.eos_token_id", id(&family.eos)),
        ("ggml.add_bos_token", Value::Bool(family.add_bos)),
        ("chat_template", Value::Text(TEMPLATE.into())),
    ];
    fields.into_iter().chain(ends).map(|(key, value)| (format!("tokenizer.{key}"), value)).collect()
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

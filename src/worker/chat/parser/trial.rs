//! Makes a reply of any bytes, in one of each kind of format, and checks that the parser loses none
//! of it. The fuzzer and a property test both run this.

use std::sync::{Arc, LazyLock};

use super::*;

/// A script's bytes from 128 on stand for these, as tokens and then in pieces.
const MARKUP: [&str; 24] = [
    "<think>",
    "</think>",
    "<call>",
    "</call>",
    "<key>",
    "</key>",
    "<value>",
    "</value>",
    "<q>",
    "<|channel|>",
    "<|message|>",
    "<|end|>",
    "[CALLS]",
    "[ID]",
    "[ARGS]",
    "\n<function=",
    "\n<parameter=",
    "\n</parameter>\n",
    "</function>\n",
    "<![CDATA[",
    "]]>",
    "{\"name\": \"",
    "\", \"arguments\": ",
    " to=functions.",
];
/// So many of the first have tokens.
const TOKENS: usize = 15;
/// No markup has these, and nothing is rewritten to them.
const PAYLOAD: u8 = 0xf8;

static FORMATS: LazyLock<Vec<Arc<ReplyFormat>>> = LazyLock::new(formats);

/// The script's first byte chooses the format, and its second the setting.
pub fn assert_loses_nothing(script: &[u8]) {
    let [format, setting, script @ ..] = script else { return };
    let format = &FORMATS[usize::from(*format) % FORMATS.len()];
    let place =
        [Place::Between, Place::Thought, Place::Answer, Place::Verbatim][usize::from(setting % 4)];
    let tools = if setting & 4 == 0 { tools() } else { Tools::default() };
    let mut parser = Parser::new(Arc::clone(format), Arc::new(tools), place, setting & 8 > 0);
    let mut written = Vec::new();
    for &byte in script {
        let bytes = token(byte);
        written.extend(values(&bytes));
        if setting & 16 > 0 && parser.would_open_call(bytes.clone()) {
            parser.open_calls();
        }
        parser.push(bytes);
        if byte == 0 {
            parser.dismiss_calls();
        }
    }
    let is_cut = setting & 32 > 0;
    parser.finish(is_cut);

    let mut read = Vec::new();
    let mut has_call = false;
    for event in parser.take_events() {
        match event {
            ParseEvent::Call(_) => has_call = true,
            ParseEvent::Arguments(text) if !has_call => {
                assert!(text.is_empty(), "there is no call")
            }
            ParseEvent::Reasoning(text)
            | ParseEvent::Answer(text)
            | ParseEvent::Arguments(text)
            | ParseEvent::Id(text) => read.extend(text),
        }
    }
    let only = |text: &[u8], is_kept: fn(&u8) -> bool| {
        Vec::from_iter(text.iter().copied().filter(is_kept))
    };
    let [given, got] = [&written, &read].map(|text| only(text, |&byte| byte >= PAYLOAD));
    assert!(given == got || (is_cut && given.starts_with(&got)), "{given:?} became {got:?}");
    // A header that a framed format does not know is markup, whatever its letters.
    let [given, got] = [&written, &read].map(|text| only(text, |&byte| byte == b'Z').len());
    assert!(given <= got || is_cut || format.is_framed, "{given} letters became {got}");
}

fn token(byte: u8) -> Vec<Byte> {
    let Some(at) = byte.checked_sub(128).map(usize::from).filter(|_| byte < PAYLOAD) else {
        return vec![Byte { value: byte, origin: Origin::Text }];
    };
    let text = MARKUP[at % MARKUP.len()];
    let origin = match at {
        TOKENS.. => Origin::Text,
        _ if text.starts_with("<|") || text.starts_with('[') => Origin::Control,
        _ => Origin::Tag,
    };
    Byte::all(text.as_bytes(), origin).collect()
}

fn tools() -> Tools {
    let signature = || {
        let kinds = [Kinds::STRING, Kinds::NUMBER, Kinds::ALL, Kinds::STRING.or(Kinds::NULL)];
        let keys = ["s", "n", "s:n", "s=n"];
        let parameters = keys.map(|key| key.as_bytes().to_vec()).into_iter().zip(kinds).collect();
        Signature { keys: keys.map(String::from).into(), parameters, others: Kinds::ALL }
    };
    Tools { names: vec!["a".into(), "ab".into()], signatures: vec![signature(), signature()] }
}

fn pattern(text: &str) -> Pattern {
    Pattern::new(text, &MARKUP.map(String::from)[..TOKENS])
}

fn formats() -> Vec<Arc<ReplyFormat>> {
    let section = |openings: &[&str], closing| Section {
        openings: openings.iter().map(|text| pattern(text)).collect(),
        closings: vec![pattern(closing)],
    };
    let format = |opening: &str, arguments, closing: &str| ReplyFormat {
        thought: section(&["<think>"], "</think>"),
        calls: CallFormat {
            openings: vec![Opening {
                pattern: pattern(opening),
                follows_text: opening.starts_with(['<', '[']),
            }],
            arguments,
            next: Some(pattern(&[closing, opening].concat()).after_any_space()),
            closing: pattern(closing).after_any_space(),
        },
        ..ReplyFormat::default()
    };
    let tagged = |opening: &str, closing: &str, is_token: bool| {
        let parameter = Parameter {
            kinds: Kinds::ALL,
            opening: pattern(opening).with_exact_end().after_any_space(),
            closing: pattern(closing).after_any_space(),
            delimiter: closing.into(),
            is_token,
            wrapper: (!is_token).then(|| ("<![CDATA[".into(), "]]>".into())),
        };
        Arguments::Tagged(vec![parameter], if is_token { Notation::Json } else { Notation::Python })
    };
    let json = Arguments::default;

    let parameters = tagged("<parameter={key}>\n", "\n</parameter>\n", false);
    let mut coder = format("<call>\n<function={name}>\n", parameters, "</function>\n</call>");
    coder
        .calls
        .openings
        .push(Opening { pattern: pattern("<function={name}>\n"), follows_text: true });
    let mut gemma = format(
        "<call>c:{name}",
        Arguments::Object(Notation::Marked { quote: "<q>".into() }),
        "</call>",
    );
    gemma.thought = section(&["<think>t"], "</think>");
    let harmony = ReplyFormat {
        thought: section(&["<|channel|>t<|message|>"], "<|end|>"),
        answer: section(&["<|channel|>f<|message|>", "<|channel|>{any}<|message|>"], "<|end|>"),
        gaps: vec![pattern("[ID]a")],
        is_framed: true,
        ..format(" to=functions.{name}<|channel|>c<|message|>", json(), "")
    };
    let others = [
        format("<call>\n{\"name\": \"{name}\", \"arguments\": ", json(), "}\n</call>"),
        format("{\"name\": \"{name}\", \"arguments\": ", json(), "}"),
        format("[CALLS]{name}[ID]{id}[ARGS]", json(), ""),
        format("<call>[{name}", Arguments::Keywords, "]</call>"),
        format("<call>{name}", tagged("<key>{key}</key><value>", "</value>", true), "</call>"),
    ];
    [coder, gemma, harmony].into_iter().chain(others).map(Arc::new).collect()
}

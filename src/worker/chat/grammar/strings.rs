//! Regular expressions for strings, quoted and bare.

use llguidance::regex_to_lark;
use regex_syntax::ast::parse::Parser;
use regex_syntax::ast::{Ast, Span};
use regex_syntax::hir::Look;
use serde_json::{Value, json};

use super::lark::{escaped, literal};
use crate::worker::chat::parser::AFTER_QUOTE;
use crate::worker::chat::schema::Limits;
use crate::worker::chat::template::ascii_only;

pub const ANY_TEXT: &str = "/(?s:.*)/";
/// Unlike any text, llguidance sees at once that nothing is left without these.
const ANY_BYTES: &str = r#"(~("" & "a"))"#;
/// The parser makes JSON of any other escape, and of a raw line break. Half a surrogate pair is no text.
const ESCAPE: &str = concat!(
    r#"\\[^u]|\\u[0-9a-fA-F]{0,3}[^0-9a-fA-F"'\\]"#,
    r"|\\u([0-9a-cefA-CEF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}",
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})",
);

const DATE: &str = concat!(
    "[0-9]{4}-((0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])",
    "|(0[469]|11)-(0[1-9]|[12][0-9]|30)|02-(0[1-9]|[12][0-9]))",
);
const TIME: &str = concat!(
    r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?",
    "([zZ]|[+-]([01][0-9]|2[0-3]):[0-5][0-9])",
);
const LABEL: &str = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";

pub fn double_quoted() -> String {
    format!(r#"/"([^"\\]|{ESCAPE})*"/"#)
}

pub fn single_quoted() -> String {
    let ends = escaped(&String::from_utf8_lossy(AFTER_QUOTE));
    format!(r"/'('*({ESCAPE})|[^'\\]|'+[^'\\{ends}])*'+/")
}

/// A JSON string as Python writes it by default, and as it writes it for a template.
pub fn json_spellings(text: &str) -> Vec<String> {
    let plain = json!(text).to_string();
    let ascii = ascii_only(&plain);
    if ascii == plain { vec![plain] } else { vec![plain, ascii] }
}

/// As Python writes it, and with its line breaks as they are.
pub fn python_spellings(text: &str) -> [String; 2] {
    let raw = format!("'{}'", text.replace('\\', "\\\\").replace('\'', "\\'"));
    [raw.replace('\n', "\\n").replace('\r', "\\r").replace('\t', "\\t"), raw]
}

/// A terminal's definition for text that keeps to the limits as it stands. `None` if one is unknown.
pub fn bare(limits: &Limits) -> Option<String> {
    let count = |keyword| limits.get(keyword).map(Value::as_u64);
    let mut all = vec![ANY_TEXT.to_owned()];
    if let Some(pattern) = limits.get("pattern") {
        all.push(searched(pattern.as_str()?)?);
    }
    if let Some(name) = limits.get("format") {
        all.push(format!("/{}/", format(name.as_str()?)?));
    }
    if let Some(least) = count("minLength") {
        all.push(format!("/(?s:.{{{},}})/", least?));
    }
    if let Some(most) = count("maxLength") {
        all.push(format!("/(?s:.{{0,{}}})/", most?));
    }
    Some(format!("({})", all.join(" & ")))
}

/// `text` and then the delimiter, which comes nowhere earlier. The delimiter stands outside the
/// intersection, since llguidance would otherwise visit each length that `text` may have.
pub fn delimited(text: &str, delimiter: &str) -> String {
    let overlaps =
        delimiter.char_indices().skip(1).filter(|(at, _)| delimiter.starts_with(&delimiter[*at..]));
    let ends = overlaps.map(|(at, _)| format!(" | {}", literal(&delimiter[..at])));
    let ends: String = ends.collect();
    let delimiter = literal(delimiter);
    format!("(({text}) & ~({ANY_TEXT} ({delimiter} {ANY_BYTES}{ends}))) {delimiter}")
}

pub fn not_beginning(text: &str, start: &str) -> String {
    format!("({text}) & ~({} {ANY_BYTES})", literal(start))
}

/// A pattern may match anywhere in a string, but each of its alternatives is tied to its anchors.
fn searched(pattern: &str) -> Option<String> {
    let pattern = regex_to_lark(pattern, "dw");
    let spans = match &Parser::new().parse(&pattern).ok()? {
        Ast::Alternation(all) => all.asts.iter().map(|each| *each.span()).collect(),
        only => vec![*only.span()],
    };
    let anywhere = |span: Span| {
        let own = &pattern[span.start.offset..span.end.offset];
        let anchors = regex_syntax::parse(own).ok()?.properties().look_set();
        let side = |anchor| if anchors.contains(anchor) { "" } else { "(?s:.*)" };
        Some(format!("/{}({own}){}/", side(Look::Start), side(Look::End)))
    };
    Some(format!("({})", spans.into_iter().map(anywhere).collect::<Option<Vec<_>>>()?.join(" | ")))
}

fn format(name: &str) -> Option<String> {
    let hex = "[0-9a-fA-F]";
    Some(match name {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("{DATE}[tT]{TIME}"),
        "duration" => {
            let time = "T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)";
            let date = "([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)";
            format!("P({date}({time})?|{time}|[0-9]+W)")
        }
        "hostname" => format!(r"{LABEL}(\.{LABEL})*"),
        "email" => {
            let word = r"[a-zA-Z0-9!#$%&'*+\/=?^_`{|}~-]+";
            format!(r"{word}(\.{word})*@{LABEL}(\.{LABEL})*")
        }
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "ipv6" => {
            let group = format!("{hex}{{1,4}}");
            let groups = |most: usize| match most {
                0 => String::new(),
                _ => format!("({group}(:{group}){{0,{}}})?", most - 1),
            };
            let shortened =
                (0..8).map(|before| format!("|{}::{}", groups(before), groups(7 - before)));
            format!("{group}(:{group}){{7}}{}", shortened.collect::<String>())
        }
        "uuid" => format!("{hex}{{8}}(-{hex}{{4}}){{3}}-{hex}{{12}}"),
        "uri" => {
            format!(r"[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~:\/?#\[\]@!$&'()*+,;=-]|%{hex}{{2}})*")
        }
        _ => return None,
    })
}

//! Rules for arguments of which each has markup of its own.

use serde_json::Value;

use super::lark::{Member, NOTHING, literal};
use super::markup::{Filling, Key};
use super::strings::not_beginning;
use super::values::Values;
use super::{numbers, strings};
use crate::worker::chat::parser::{Kinds, Parameter, Part};
use crate::worker::chat::schema::{Id, Object, Shape, Shapes, Unheld};

pub fn arguments(values: &mut Values, object: &Object, markup: &[Parameter]) -> String {
    let mut argument = |key, id| {
        let ways: Vec<_> =
            markup.iter().filter_map(|each| argument(values, each, key, id)).collect();
        (!ways.is_empty()).then(|| values.writer.lark.any_of(ways))
    };
    let members = object.properties.iter().filter_map(|property| {
        let rule = argument(Key::Listed(&property.key), property.shape)?;
        Some(Member { rule, is_required: property.is_required })
    });
    let members = members.collect();
    let listed: Vec<_> = object.properties.iter().map(|property| property.key.as_str()).collect();
    // A closing that repeats the key cannot be written for one that is unknown.
    let repeats_key = markup.iter().any(Parameter::repeats_key);
    let other =
        object.others.filter(|_| !repeats_key).and_then(|id| argument(Key::Other(&listed), id));
    values.writer.lark.in_any_order(members, other, NOTHING)
}

/// Where a value may be a bare string too, the parser takes any digits for a number and either word
/// for a boolean. No grammar can then hold those to less.
pub fn check_strict(shapes: &Shapes, markup: &[Parameter]) -> Result<(), Unheld> {
    let signature = shapes.signature();
    let values = shapes.arguments().into_iter().flat_map(|object| {
        let listed =
            object.properties.iter().map(|it| (it.shape, signature.kinds_of(it.key.as_bytes())));
        listed.chain(object.others.map(|id| (id, signature.others)))
    });
    for ((id, read_as), each) in
        values.flat_map(|value| markup.iter().map(move |each| (value, each)))
    {
        let read_as = read_as.and(each.kinds);
        if read_as.has(Kinds::STRING)
            && shapes.kinds(id).has(Kinds::STRING)
            && let Some(keyword) = narrower_than(read_as, shapes, id)
        {
            return Err(Unheld(format!("{keyword} beside the type string")));
        }
    }
    Ok(())
}

/// The keyword by which a shape refuses some value of these kinds that is no string.
fn narrower_than(kinds: Kinds, shapes: &Shapes, id: Id) -> Option<&str> {
    let choices: Vec<_> = shapes.choices(id).into_iter().map(|id| &shapes.all[id]).collect();
    let allows = |truth: bool| {
        choices.iter().any(|it| matches!(it, Shape::Constant(value) if value == truth))
    };
    if !shapes.kinds(id).has(kinds) {
        return Some("anyOf");
    }
    if kinds.has(Kinds::BOOLEAN) && !(allows(true) && allows(false)) {
        return Some("enum");
    }
    let mut numbers = choices.iter().filter(|choice| choice.kind().and(kinds).meets(Kinds::NUMBER));
    numbers.find_map(|choice| match choice {
        Shape::Number { limits, .. } => limits.keys().next().map(String::as_str),
        _ => Some("enum"),
    })
}

/// `None` if this markup is not for such values.
fn argument(values: &mut Values, markup: &Parameter, key: Key, id: Id) -> Option<String> {
    let shapes = values.shapes;
    let mut choices = shapes.choices(id);
    choices.retain(|&id| markup.kinds.meets(shapes.all[id].kind()));
    let may_be_string = choices.iter().any(|&id| shapes.all[id].kind() == Kinds::STRING);
    let (bare, others): (Vec<_>, Vec<_>) = choices.into_iter().partition(|&id| {
        may_be_string && !matches!(shapes.all[id], Shape::Array(_) | Shape::Object(_))
    });
    let kinds = others.iter().map(|&id| shapes.all[id].kind()).fold(Kinds::default(), Kinds::or);

    let filling = Filling { key, ..Filling::default() };
    let mut ways = Vec::new();
    if !bare.is_empty() {
        let is_any_text =
            |&id: &Id| matches!(&shapes.all[id], Shape::String(limits) if limits.is_empty());
        if id == Shapes::ANY || (!shapes.is_strict && bare.iter().any(is_any_text)) {
            return Some(enclosed(values, markup, filling, strings::ANY_TEXT));
        }
        let text = bare_text(values, &bare, kinds);
        ways.push(enclosed(values, markup, filling, &text));
    }
    if !others.is_empty() {
        let opening = values.writer.parts(&markup.opening.parts, filling);
        // The parser of a bare string takes only the exact delimiter.
        let (space, closing) = match may_be_string {
            true => (NOTHING.into(), exact_closing(values, markup, filling)),
            false => (values.writer.space(""), values.writer.parts(&markup.closing.parts, filling)),
        };
        ways.push(format!("{opening} {space} {} {closing}", values.any_of(&others)));
    }
    (!ways.is_empty()).then(|| values.writer.lark.any_of(ways))
}

/// A terminal's definition. A string may not begin as the values of the `other` kinds do.
fn bare_text(values: &Values, choices: &[Id], other: Kinds) -> String {
    let definition = |&id: &Id| match &values.shapes.all[id] {
        Shape::Constant(Value::String(text)) => literal(text),
        Shape::Constant(value) => values.spellings(value).join(" | "),
        Shape::Number { is_integer: true, .. } => numbers::INTEGER.into(),
        Shape::Number { .. } => numbers::NUMBER.into(),
        Shape::String(limits) => strings::bare(limits).unwrap_or_else(|| strings::ANY_TEXT.into()),
        _ => unreachable!("the caller has set arrays and objects apart"),
    };
    let any = choices.iter().map(definition).collect::<Vec<_>>().join(" | ");
    let openers = [(Kinds::ARRAY, "["), (Kinds::OBJECT, "{")];
    let taken = openers.into_iter().filter(|(kind, _)| other.has(*kind));
    taken.fold(any, |text, (_, opener)| not_beginning(&text, opener))
}

fn enclosed(values: &mut Values, markup: &Parameter, filling: Filling, text: &str) -> String {
    let writer = &mut *values.writer;
    let delimiter = delimiter(markup, filling);
    if let (true, [opening @ .., Part::Marker { text: last, .. }]) =
        (markup.is_token, &markup.opening.parts[..])
    {
        let rest = writer.parts(&markup.closing.parts[2..], filling);
        return format!(
            "{} {} {rest}",
            writer.parts(opening, filling),
            writer.between(last, text, &delimiter)
        );
    }
    let value = match &markup.wrapper {
        None if markup.closes_on_own_line() => format!(
            "({}) | ((({text}) & {NOTHING}) {})",
            strings::delimited(&not_beginning(text, &delimiter[1..]), &delimiter),
            literal(&delimiter[1..]),
        ),
        None => strings::delimited(text, &delimiter),
        Some((start, end)) => format!(
            "({}) | ({} ({}))",
            strings::delimited(&not_beginning(text, start), &delimiter),
            literal(start),
            strings::delimited(text, &[end, &delimiter[..]].concat()),
        ),
    };
    format!("{} {}", writer.parts(&markup.opening.parts, filling), writer.lark.terminal(value))
}

fn exact_closing(values: &mut Values, markup: &Parameter, filling: Filling) -> String {
    match markup.is_token {
        true => values.writer.parts(&markup.closing.parts[1..], filling),
        false => literal(&delimiter(markup, filling)),
    }
}

fn delimiter(markup: &Parameter, filling: Filling) -> String {
    match filling.key {
        Key::Listed(key) => markup.delimiter.replace("{key}", key),
        Key::Other(_) => markup.delimiter.clone(),
    }
}

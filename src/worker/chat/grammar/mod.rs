//! Writes the grammar that holds a reply's calls to their format and to their tools' schemas.
//!
//! There are two of each. One allows any layout, and says what is allowed. The other has only the
//! template's layout, and so knows which text comes next, to draft it and to steer by.

mod lark;
mod markup;
mod numbers;
mod strings;
mod tagged;
mod values;

use std::sync::Arc;

use serde_json::Value;
use tracing::warn;

use self::lark::{Lark, NOTHING, literal};
use self::markup::{Filling, Writer};
use self::values::Values;
use super::lexicon::Lexicon;
use super::parser::{Arguments, CallFormat, Notation, Part, Pattern, Tools};
use super::schema::{Reducer, Shape, Shapes, Unheld};
use super::syntax::Syntax;
use crate::shared::protocol::{Error, Token};

/// What a reply needs to make calls.
#[derive(Clone)]
pub struct Callable {
    pub tools: Arc<Tools>,
    pub syntax: Syntax,
}

#[derive(serde::Serialize)]
pub struct Tool<'a> {
    pub name: &'a str,
    pub parameters: &'a Value,
    pub is_strict: bool,
}

struct Grammar<'a> {
    lexicon: &'a Arc<Lexicon>,
    format: &'a CallFormat,
    delimiters: Vec<(String, Token)>,
    has_one_call: bool,
}

impl Callable {
    pub fn new(
        lexicon: &Arc<Lexicon>,
        format: &CallFormat,
        tools: &[Tool],
        has_one_call: bool,
    ) -> Result<Self, Error> {
        let grammar =
            Grammar { lexicon, format, delimiters: delimiters(format, lexicon), has_one_call };
        let shapes =
            tools.iter().map(|tool| grammar.shapes(tool)).collect::<Result<Vec<_>, _>>()?;
        // The parser keeps the declared types, whatever the grammar has to give up.
        let signatures = shapes.iter().map(Shapes::signature).collect();
        let syntax = grammar.compile_most_of(tools, shapes).map_err(|reason| {
            Error::invalid("tools", format!("they are too much for one grammar: {reason}"))
        })?;
        let names = tools.iter().map(|tool| tool.name.into()).collect();
        Ok(Self { tools: Arc::new(Tools { names, signatures }), syntax })
    }
}

impl Grammar<'_> {
    fn shapes(&self, tool: &Tool) -> Result<Shapes, Error> {
        let can_hold = |shape: &Shape| self.can_hold(shape);
        let reduced = Reducer::reduce(tool.parameters, tool.is_strict, &can_hold);
        let reduced = reduced.and_then(|(shapes, left_free)| {
            if !left_free.is_empty() {
                warn!("calls of {:.100} are not held to {}", tool.name, left_free.join(", "));
            }
            let markup = self.format.arguments.parameters();
            if tool.is_strict {
                tagged::check_strict(&shapes, markup)?;
            }
            Ok(shapes)
        });
        reduced.map_err(|Unheld(keyword)| {
            let name = tool.name;
            Error::invalid(
                "tools",
                format!("{name:.100} is strict, but calls cannot be held to its {keyword}"),
            )
        })
    }

    /// Python has both kinds of string, the quoted and the bare.
    fn can_hold(&self, shape: &Shape) -> bool {
        let is_known = match shape {
            Shape::String(limits) => strings::bare(limits).is_some(),
            Shape::Number { is_integer, limits } => numbers::is_possible(*is_integer, limits),
            _ => true,
        };
        if !is_known {
            return false;
        }
        let mut writer = self.writer(false);
        let start = Values::new(&mut writer, &Shapes::free(), Notation::Python).shape(shape);
        self.lexicon.can_compile(writer.lark.into_text(&start))
    }

    /// Where all is too much, tools that are not strict lose their limits, and then their schemas.
    fn compile_most_of(&self, tools: &[Tool], mut shapes: Vec<Shapes>) -> anyhow::Result<Syntax> {
        let losses: [(_, fn(&mut Shapes)); 2] = [
            ("the limits of strings, numbers and arrays", Shapes::drop_limits),
            ("their schemas", |shapes| *shapes = Shapes::free()),
        ];
        for (lost, loosen) in losses {
            match self.compile(tools, &shapes) {
                Err(reason) => warn!("only strict tools are held to {lost}: {reason}"),
                syntax => return syntax,
            }
            shapes.iter_mut().filter(|shapes| !shapes.is_strict).for_each(loosen);
        }
        self.compile(tools, &shapes)
    }

    fn compile(&self, tools: &[Tool], shapes: &[Shapes]) -> anyhow::Result<Syntax> {
        let [any, usual] = [false, true].map(|is_usual| self.write(tools, shapes, is_usual));
        let markers = self.patterns().flat_map(|pattern| &pattern.parts);
        let markers = markers.filter_map(|part| self.lexicon.markup.token_for(part.literal()?));
        let delimiters = self.delimiters.iter().map(|(_, token)| *token);
        Syntax::of_calls(self.lexicon, [any, usual], markers.collect(), delimiters.collect())
    }

    fn patterns(&self) -> impl Iterator<Item = &Pattern> {
        let CallFormat { openings, arguments, next, closing } = self.format;
        let parameters =
            arguments.parameters().iter().flat_map(|each| [&each.opening, &each.closing]);
        openings.iter().map(|first| &first.pattern).chain(next).chain([closing]).chain(parameters)
    }

    fn writer(&self, is_usual: bool) -> Writer<'_> {
        Writer { lark: Lark::default(), is_usual, delimiters: &self.delimiters }
    }

    fn write(&self, tools: &[Tool], shapes: &[Shapes], is_usual: bool) -> String {
        let mut writer = self.writer(is_usual);
        let calls = tools
            .iter()
            .zip(shapes)
            .map(|(tool, shapes)| (literal(tool.name), self.arguments(&mut writer, shapes)));
        let calls: Vec<_> = calls.collect();
        let openings: Vec<_> = self.format.openings.iter().map(|first| &first.pattern).collect();
        let first = any_call(&mut writer, &openings, &calls);
        let next = if self.has_one_call { None } else { self.format.next.as_ref() };
        let later = next.map(|next| format!("{}*", any_call(&mut writer, &[next], &calls)));
        let closing = writer.parts(&self.format.closing.parts, Filling::default());
        let last_space = if self.format.next.is_some() { writer.space("") } else { NOTHING.into() };
        writer
            .lark
            .into_text(&format!("{first} {} {closing} {last_space}", later.unwrap_or_default()))
    }

    fn arguments(&self, writer: &mut Writer, shapes: &Shapes) -> String {
        let space = writer.space("");
        let mut values = Values::new(writer, shapes, self.format.arguments.notation());
        let rule = |object| match &self.format.arguments {
            Arguments::Object(_) => format!("{space} {}", values.object(object)),
            Arguments::Keywords => values.keywords(object),
            Arguments::Tagged(markup, _) => tagged::arguments(&mut values, object, markup),
        };
        let rules: Vec<_> = shapes.arguments().into_iter().map(rule).collect();
        writer.lark.any_of(rules)
    }
}

/// One of the patterns, with one of the `calls`: a name and its arguments. Patterns that are alike
/// up to the name share their rules, which keeps the parser's rows short.
fn any_call(writer: &mut Writer, patterns: &[&Pattern], calls: &[(String, String)]) -> String {
    let mut by_lead: Vec<(&[Part], Vec<&[Part]>)> = Vec::new();
    for Pattern { parts } in patterns {
        let name =
            parts.iter().position(|part| *part == Part::Name).expect("the probe has found a name");
        match by_lead.iter_mut().find(|(lead, _)| *lead == &parts[..name]) {
            Some((_, rests)) => rests.push(&parts[name + 1..]),
            None => by_lead.push((&parts[..name], vec![&parts[name + 1..]])),
        }
    }
    let mut ways = Vec::new();
    for (lead, rests) in by_lead {
        let named = |(name, arguments): &(String, String)| {
            let filling = Filling { name, ..Filling::default() };
            let rests: Vec<_> = rests.iter().map(|rest| writer.parts(rest, filling)).collect();
            format!("{name} {} {arguments}", writer.lark.any_of(rests))
        };
        let named: Vec<_> = calls.iter().map(named).collect();
        // A space that opens a header may be the prompt's, or the parser may have dropped it.
        let (space, lead) = match lead {
            [Part::Space(_), rest @ ..]
                if writer.is_usual && lead[0] == Part::Space(" ".into()) =>
            {
                ("\" \"?", rest)
            }
            _ => ("", lead),
        };
        ways.push(format!(
            "{space} {} {}",
            writer.parts(lead, Filling::default()),
            writer.lark.any_of(named)
        ));
    }
    writer.lark.any_of(ways)
}

fn delimiters(format: &CallFormat, lexicon: &Lexicon) -> Vec<(String, Token)> {
    let by_tokens = format.arguments.parameters().iter().filter(|each| each.is_token);
    let ends = by_tokens.flat_map(|each| {
        [each.opening.parts.last().and_then(Part::literal), Some(&each.delimiter)]
    });
    let mut texts: Vec<_> = ends.flatten().map(String::from).collect();
    if let Notation::Marked { quote, .. } = format.arguments.notation() {
        texts.push(quote);
    }
    texts
        .into_iter()
        .filter_map(|text| Some((text.clone(), lexicon.markup.token_for(&text)?)))
        .collect()
}

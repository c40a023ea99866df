//! A Jinja chat template, rendered as transformers renders it.

mod input;
mod messages;
mod python;
mod source;

use anyhow::{Result, anyhow};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, UndefinedBehavior, Value};

pub use self::input::{Ending, Input};
pub use self::messages::{Fields, Reasoning};
use self::python::from_json;
pub use self::python::{arguments_of, ascii_only, dumps, python_float};

/// The bound on one rendering, in minijinja's instructions, of which it runs some 50 million a second.
const FUEL: u64 = 200_000_000;
/// Variables that stand for the date, with their formats.
const DATES: [(&str, &str); 2] = [("date_string", "%d %b %Y"), ("datetime", "%b %d %Y")];
/// A GGUF, or `--chat-template`, may give this name in place of a template.
pub const CHATML: &str = "chatml";
const CHATML_SOURCE: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n\
    {{ message.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

pub struct Template {
    environment: Environment<'static>,
    pub source: String,
    pub fields: Fields,
    /// It prints the date or the time.
    pub is_dated: bool,
}

impl Template {
    /// `for_tools` takes the place of `source` in chats that have tools.
    pub fn new(source: &str, for_tools: Option<&str>, [bos, eos]: [&str; 2]) -> Result<Self> {
        let source = if source == CHATML { CHATML_SOURCE } else { source };
        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_undefined_behavior(UndefinedBehavior::Chainable);
        environment.set_fuel(Some(FUEL));
        environment.add_global("bos_token", bos);
        environment.add_global("eos_token", eos);
        python::add_to(&mut environment);
        let sources = [("plain", source), ("for tools", for_tools.unwrap_or(source))];
        for (name, source) in sources {
            environment.add_template_owned(name, source::prepared(source)).map_err(with_line)?;
        }
        let clocks = ["strftime_now", DATES[0].0, DATES[1].0];
        let is_dated =
            sources.iter().any(|(_, source)| clocks.iter().any(|it| source.contains(it)));
        Ok(Self { environment, source: source.into(), fields: Fields::default(), is_dated })
    }

    pub fn reads_effort(&self) -> bool {
        ["reasoning_effort", "reasoning_strength"].iter().any(|name| self.source.contains(name))
    }

    /// A reply that is continued is rendered as a whole one.
    pub fn render(&self, input: &Input) -> Result<String> {
        let name = if input.tools.is_empty() { "plain" } else { "for tools" };
        let template = self.environment.get_template(name)?;
        template.render(self.variables(input)).map_err(with_line)
    }

    fn variables(&self, input: &Input) -> Value {
        let tools =
            (!input.tools.is_empty()).then(|| Value::from_iter(input.tools.iter().map(from_json)));
        let mut all = vec![
            ("tools", tools.into()),
            ("documents", ().into()),
            ("add_generation_prompt", (input.ending == Ending::Opening).into()),
            ("enable_thinking", true.into()),
        ];
        if self.is_dated {
            let time = input.time;
            all.push((
                "strftime_now",
                Value::from_function(move |format: &str| strftime(time, format)),
            ));
            all.extend(
                DATES.map(|(name, format)| {
                    (name, strftime(time, format).unwrap_or_default().into())
                }),
            );
        }
        // These are llama-server's names for what templates name in several ways.
        if let Some(effort) = input.variables.get("reasoning_effort") {
            all.push(("reasoning_strength", from_json(effort)));
        }
        if let Some(preserves) =
            input.variables.get("preserve_reasoning").and_then(|it| it.as_bool())
        {
            all.push(("preserve_thinking", preserves.into()));
            let dropping = ["clear_thinking", "truncate_history_thinking", "drop_thinking"];
            all.extend(dropping.map(|name| (name, (!preserves).into())));
        }
        all.extend(input.variables.iter().map(|(name, value)| (name.as_str(), from_json(value))));
        all.push(("messages", self.fields.messages(input.messages, &input.cancellation)));
        Value::from_pairs(all)
    }
}

pub fn date_of(time: u64) -> String {
    strftime(time, "%A, %Y-%m-%d").unwrap_or_default()
}

fn strftime(time: u64, format: &str) -> Result<String, Error> {
    let local = jiff::Timestamp::from_second(time as i64)
        .map(|it| it.to_zoned_datetime(jiff::tz::TimeZone::system()));
    let text = local.and_then(|local| jiff::fmt::strtime::format(format, &local));
    text.map_err(|reason| Error::new(ErrorKind::InvalidOperation, reason.to_string()))
}

fn with_line(error: Error) -> anyhow::Error {
    let cause = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => "it takes too many steps".into(),
        (ErrorKind::InvalidOperation | ErrorKind::SyntaxError, Some(detail)) => detail.into(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    let line = error.line().map(|line| format!("line {line}: ")).unwrap_or_default();
    anyhow!("{line}{cause:.500}")
}

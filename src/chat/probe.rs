//! What a template accepts and what it shows, found once by rendering small chats.

use serde_json::json;

use super::call_style::CallStyle;
use super::input::input;
use crate::llama::{Rendered, Template};
use crate::protocol::{Chat, Message, Role, ToolCall, ToolChoice};

const TOOL: &str = "its_name";

pub struct Probe {
    /// Its rendering of a lone question, unless it refuses even that.
    pub question: Option<Rendered>,
    /// It shows a system message in mid-conversation where it stands.
    pub keeps_late_system: bool,
    pub tools: ToolSupport,
}

/// The parts of using tools that a template does itself. The others are filled in.
pub struct ToolSupport {
    pub lists_tools: bool,
    pub shows_results: bool,
    pub calls: Calls,
}

pub enum Calls {
    /// The template writes past calls, and llama.cpp reads new ones. If it lists no tools, the model
    /// is shown this example.
    Shown { example: String },
    /// The template writes none, but its model knows this style.
    Known(CallStyle),
    /// The model has to be told how to call.
    Taught,
}

impl Probe {
    pub fn of(template: &Template) -> Self {
        let roles = [Role::System, Role::User, Role::Assistant, Role::System, Role::User];
        let texts = ["first?", "second?", "third?", "fourth?", "fifth?"];
        let messages: Vec<_> =
            roles.into_iter().zip(texts).map(|(role, text)| Message::new(role, text)).collect();
        let render = |messages| template.render(&input(messages, &Chat::default(), None, 0)).ok();
        Self {
            question: render(&messages[1..2]),
            keeps_late_system: render(&messages).is_some_and(|rendered| {
                let places = texts.map(|text| rendered.text.find(text));
                places[0].is_some() && places.is_sorted()
            }),
            tools: ToolSupport::of(template),
        }
    }

    pub fn thinks(&self) -> bool {
        self.question.as_ref().is_some_and(|rendered| rendered.thinks)
    }
}

impl ToolSupport {
    fn of(template: &Template) -> Self {
        let parameters = json!({"type": "object", "properties": {"argument": {"type": "string"}}});
        let function = json!({"name": TOOL, "description": "", "parameters": parameters});
        let chat = Chat {
            tools: vec![json!({"type": "function", "function": function})],
            tool_choice: ToolChoice::Required,
            ..Chat::default()
        };
        let render = |messages: &[Message]| template.render(&input(messages, &chat, None, 0)).ok();
        let shows = |messages: &[Message], text: &str| {
            render(messages).is_some_and(|rendered| rendered.text.contains(text))
        };

        // Nine letters and digits is what the strictest templates accept.
        let (id, arguments) =
            ("call00001".to_owned(), json!({"argument": "its value"}).to_string());
        let call = ToolCall { id: id.clone(), name: TOOL.into(), arguments };
        let round = [
            Message::new(Role::User, "question?"),
            Message { tool_calls: vec![call], ..Message::new(Role::Assistant, "") },
            Message { tool_call_id: Some(id), ..Message::new(Role::Tool, "result?") },
        ];
        let asked = render(&round[..1]);
        let lists_tools = asked.as_ref().is_some_and(|asked| asked.text.contains(TOOL));
        let shows_calls =
            asked.is_some_and(|asked| !asked.grammar.is_empty()) && shows(&round, "its value");
        let example = || written_turn(render, &round[0], &round[1]);
        let calls = match (shows_calls, lists_tools) {
            (true, true) => Some(Calls::Shown { example: String::new() }),
            (true, false) => example().map(|example| Calls::Shown { example }),
            (false, true) => CallStyle::of_template(&template.abilities.source).map(Calls::Known),
            (false, false) => None,
        };
        Self {
            lists_tools,
            // A template that knows nothing of tools may still print any role that it is given.
            shows_results: (lists_tools || calls.is_some()) && shows(&round, "result?"),
            calls: calls.unwrap_or(Calls::Taught),
        }
    }

    /// The style in which past calls must be written for the template, if they must.
    pub fn style(&self) -> Option<CallStyle> {
        match self.calls {
            Calls::Shown { .. } => None,
            Calls::Known(style) => Some(style),
            Calls::Taught => Some(CallStyle::Tagged),
        }
    }
}

/// What the template writes for `reply`, at the place where it would put a plain answer's text.
fn written_turn(
    render: impl Fn(&[Message]) -> Option<Rendered>,
    question: &Message,
    reply: &Message,
) -> Option<String> {
    let history = |reply: Message| {
        let Rendered { text, opening, .. } = render(&[question.clone(), reply])?;
        Some(text.strip_suffix(&opening).unwrap_or(&text).to_owned())
    };
    let plain = history(Message::new(Role::Assistant, "answer?"))?;
    let (before, after) = plain.split_once("answer?")?;
    let turn = history(reply.clone())?;
    Some(turn.strip_prefix(before)?.split_once(after)?.0.to_owned()).filter(|_| !after.is_empty())
}

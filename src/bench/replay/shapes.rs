//! How each agent lays its requests out. The words are our own; the parts, their order and their
//! shares of the whole are those of Claude Code 2.1, Codex 0.177 and opencode 1.19.

use serde_json::{Value, json};

use crate::bench::text::prose;

const QUESTION: &str = "Read all the files.";
const TOOLS: u64 = 10;
const LOADED_TOOL: &str = "fetch";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Agent {
    Claude,
    Codex,
    Opencode,
}

/// What a reply is made to be, so that any model will do.
#[derive(Clone, Copy, PartialEq)]
pub enum Wish {
    Read,
    LoadTool,
    Answer,
}

#[derive(Clone)]
pub struct Session {
    agent: Agent,
    /// A hundredth of the words that the conversation reaches.
    percent: usize,
    files: usize,
    repository: u64,
    system: String,
    has_tools: bool,
    has_loaded_tool: bool,
    /// Messages, or Codex's items.
    history: Vec<Value>,
    replies: u64,
}

impl Session {
    pub fn new(agent: Agent, words: usize, files: usize, repository: u64) -> Self {
        let percent = (words / 100).max(1);
        let system = match agent {
            Agent::Claude => prose(2 * percent, 1),
            Agent::Codex => prose(7 * percent, 2),
            Agent::Opencode => {
                format!("{}\nThe folder is /work/{repository}.", prose(3 * percent, 3))
            }
        };
        let mut session = Self {
            agent,
            percent,
            files,
            repository,
            system,
            has_tools: true,
            has_loaded_tool: false,
            history: Vec::new(),
            replies: 0,
        };
        session.begin(QUESTION);
        session
    }

    /// opencode asks for a title.
    pub fn side_request(&self) -> Option<Self> {
        (self.agent == Agent::Opencode).then(|| self.apart(prose(self.percent, 4), QUESTION.into()))
    }

    /// The request for a summary. opencode makes it without the conversation's start.
    pub fn summarising(&self) -> Self {
        if self.agent == Agent::Opencode {
            return self.apart(prose(self.percent, 5), prose(10 * self.percent, 6));
        }
        let mut asking = self.clone();
        asking.ask(&prose(2 * self.percent, 7));
        asking
    }

    pub fn compact(&mut self) {
        self.begin(&prose(self.percent, 8));
    }

    pub fn ask(&mut self, question: &str) {
        self.history.push(json!({"role": "user", "content": question}));
    }

    pub fn route(&self) -> &'static str {
        match self.agent {
            Agent::Claude => "/v1/messages",
            Agent::Codex => "/v1/responses",
            Agent::Opencode => "/v1/chat/completions",
        }
    }

    pub fn request(&self, wish: Wish) -> Value {
        let name = if wish == Wish::Read { "read" } else { "search" };
        let mut request = match self.agent {
            Agent::Claude => {
                let billing = format!("x-anthropic-billing-header: cch={};", self.replies);
                let system = [billing, self.system.clone()]
                    .map(|text| json!({"type": "text", "text": text}));
                json!({"system": system, "messages": self.history, "tool_choice": {"type": "tool", "name": name}})
            }
            Agent::Codex => {
                let input =
                    [&[json!({"role": "developer", "content": self.system})], &self.history[..]]
                        .concat();
                json!({"input": input, "store": false, "reasoning": {"effort": "none"},
                    "tool_choice": {"type": "function", "name": name}})
            }
            Agent::Opencode => {
                let messages =
                    [&[json!({"role": "system", "content": self.system})], &self.history[..]]
                        .concat();
                json!({"messages": messages, "reasoning_effort": "none",
                    "tool_choice": {"type": "function", "function": {"name": name}}})
            }
        };
        request["tools"] = self.tools().into();
        if wish == Wish::Answer {
            request["tool_choice"] = "none".into();
            request["regex"] = "That is all[.]".into();
        }
        request
    }

    /// Adds the reply, and the result of its call.
    pub fn take(&mut self, reply: &Value, wish: Wish) {
        self.replies += 1;
        let text = prose(37 * self.percent / 10, 1000 * self.repository + self.replies);
        let loads = wish == Wish::LoadTool;
        self.has_loaded_tool |= loads;
        let last = |list: &Value| {
            list.as_array().and_then(|list| list.last().cloned()).unwrap_or_default()
        };
        let results = match self.agent {
            Agent::Claude => {
                self.history.push(json!({"role": "assistant", "content": reply["content"]}));
                let content = match loads {
                    true => json!([{"type": "tool_reference", "tool_name": LOADED_TOOL}]),
                    false => json!(text),
                };
                let id = &last(&reply["content"])["id"];
                vec![
                    json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": content}]}),
                ]
            }
            Agent::Codex => {
                self.history.extend(reply["output"].as_array().into_iter().flatten().cloned());
                let id = &last(&reply["output"])["call_id"];
                let output = if loads { "Found one." } else { &text };
                let loaded =
                    json!({"type": "tool_search_output", "tools": [self.tool(LOADED_TOOL, 99)]});
                let result =
                    json!({"type": "function_call_output", "call_id": id, "output": output});
                [result].into_iter().chain(loads.then_some(loaded)).collect()
            }
            // It loads a skill, which is only text.
            Agent::Opencode => {
                let message = &reply["choices"][0]["message"];
                self.history.push(message.clone());
                vec![
                    json!({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": text}),
                ]
            }
        };
        if wish != Wish::Answer {
            self.history.extend(results);
        }
    }

    fn begin(&mut self, question: &str) {
        let folder = format!("The folder is /work/{}.", self.repository);
        self.history.clear();
        match self.agent {
            Agent::Claude => {
                let reminder = format!(
                    "<system-reminder>\n{folder} {}\n</system-reminder>",
                    prose(self.percent, 9)
                );
                let parts = [&reminder, question].map(|text| json!({"type": "text", "text": text}));
                self.history.push(json!({"role": "user", "content": parts}));
                self.history
                    .push(json!({"role": "system", "content": prose(3 * self.percent, 10)}));
            }
            Agent::Codex => [&folder, question].into_iter().for_each(|text| self.ask(text)),
            Agent::Opencode => self.ask(question),
        }
    }

    fn apart(&self, system: String, question: String) -> Self {
        let history = vec![json!({"role": "user", "content": question})];
        Self { system, history, has_tools: false, ..self.clone() }
    }

    fn tools(&self) -> Vec<Value> {
        let others = (2..TOOLS).map(|at| format!("tool_{at}"));
        let names = ["read", "search"].map(String::from).into_iter().chain(others);
        let mut tools: Vec<_> =
            names.zip(20..).map(|(name, seed)| self.tool(&name, seed)).collect();
        // Claude Code keeps its list in the order of the names.
        if self.agent == Agent::Claude && self.has_loaded_tool {
            tools.insert(0, self.tool(LOADED_TOOL, 99));
            tools[0]["defer_loading"] = true.into();
        }
        if self.has_tools { tools } else { Vec::new() }
    }

    fn tool(&self, name: &str, seed: u64) -> Value {
        let description =
            prose(self.percent * if self.agent == Agent::Claude { 12 } else { 7 } / 10, seed);
        let paths: Vec<_> = (0..self.files).map(|file| format!("{file}.txt")).collect();
        let path = if name == "read" { json!({"enum": paths}) } else { json!({"enum": ["all"]}) };
        let schema = json!({"type": "object", "properties": {"path": path}, "required": ["path"], "additionalProperties": false});
        match self.agent {
            Agent::Claude => {
                json!({"name": name, "description": description, "input_schema": schema})
            }
            Agent::Codex => {
                json!({"type": "function", "name": name, "description": description, "parameters": schema})
            }
            Agent::Opencode => {
                json!({"type": "function", "function": {"name": name, "description": description, "parameters": schema}})
            }
        }
    }
}

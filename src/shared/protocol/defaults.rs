//! What a model's settings supply where a request says nothing.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Message, PromptInput, Request, Role, Sampling, Thinking};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Defaults {
    pub system: Option<String>,
    pub sampling: Sampling,
    pub seed: Option<u64>,
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
    pub thinking: Option<Thinking>,
    /// For the template.
    pub variables: Map<String, Value>,
}

impl Defaults {
    pub fn fill(&self, request: &mut Request) {
        request.sampling = request.sampling.or(self.sampling);
        request.seed = request.seed.or(self.seed);
        request.max_tokens = request.max_tokens.or(self.max_tokens);
        if request.stop.is_empty() {
            request.stop.clone_from(&self.stop);
        }
        request.prompts.iter_mut().for_each(|prompt| self.fill_prompt(prompt));
    }

    pub fn fill_prompt(&self, prompt: &mut PromptInput) {
        let PromptInput::Chat(chat) = prompt else { return };
        let has_own = chat.messages.iter().any(|message| message.role == Role::System);
        if !has_own
            && chat.earlier.is_empty()
            && let Some(system) = self.system.as_ref()
        {
            chat.messages.insert(0, Message::new(Role::System, system));
        }
        let says_how_to_think =
            chat.thinking.is_some() || chat.variables.contains_key("enable_thinking");
        if !says_how_to_think {
            chat.thinking.clone_from(&self.thinking);
        }
        for (name, value) in &self.variables {
            if !(says_how_to_think && ["enable_thinking", "reasoning_effort"].contains(&&**name)) {
                chat.variables.entry(name).or_insert_with(|| value.clone());
            }
        }
    }
}

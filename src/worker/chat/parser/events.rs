//! What the parser has found. Its bytes may end within a character.

#[derive(Debug, PartialEq)]
pub enum Event {
    Reasoning(Vec<u8>),
    Answer(Vec<u8>),
    /// With the tool's place.
    Call(usize),
    /// More of the latest call's JSON.
    Arguments(Vec<u8>),
    /// Of the first call that has none yet, in formats that have the model write it.
    Id(Vec<u8>),
}

/// Text of the same kind as the last event's joins that.
#[derive(Default)]
pub struct Events(Vec<Event>);

impl Events {
    pub fn push(&mut self, event: Event) {
        self.0.push(event);
    }

    pub fn reasoning(&mut self) -> &mut Vec<u8> {
        self.last_like(Event::Reasoning(Vec::new()))
    }

    pub fn answer(&mut self) -> &mut Vec<u8> {
        self.last_like(Event::Answer(Vec::new()))
    }

    pub fn arguments(&mut self) -> &mut Vec<u8> {
        self.last_like(Event::Arguments(Vec::new()))
    }

    pub fn take(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.0)
    }

    fn last_like(&mut self, empty: Event) -> &mut Vec<u8> {
        if self.0.last().map(std::mem::discriminant) != Some(std::mem::discriminant(&empty)) {
            self.0.push(empty);
        }
        match self.0.last_mut() {
            Some(Event::Reasoning(text) | Event::Answer(text) | Event::Arguments(text)) => text,
            _ => unreachable!("only those three are asked for"),
        }
    }
}

//! What the parser has found. Its bytes may end within a character.

#[derive(Debug, PartialEq)]
pub enum ParseEvent {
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
pub struct Events(Vec<ParseEvent>);

impl Events {
    pub fn push(&mut self, event: ParseEvent) {
        self.0.push(event);
    }

    pub fn reasoning(&mut self) -> &mut Vec<u8> {
        self.last_like(ParseEvent::Reasoning(Vec::new()))
    }

    pub fn answer(&mut self) -> &mut Vec<u8> {
        self.last_like(ParseEvent::Answer(Vec::new()))
    }

    pub fn arguments(&mut self) -> &mut Vec<u8> {
        self.last_like(ParseEvent::Arguments(Vec::new()))
    }

    pub fn take(&mut self) -> Vec<ParseEvent> {
        std::mem::take(&mut self.0)
    }

    fn last_like(&mut self, empty: ParseEvent) -> &mut Vec<u8> {
        if self.0.last().map(std::mem::discriminant) != Some(std::mem::discriminant(&empty)) {
            self.0.push(empty);
        }
        match self.0.last_mut() {
            Some(
                ParseEvent::Reasoning(text)
                | ParseEvent::Answer(text)
                | ParseEvent::Arguments(text),
            ) => text,
            _ => unreachable!("only those three are asked for"),
        }
    }
}

//! Follows Markdown's code spans and fences, within which markup is only quoted.

const SHORTEST_FENCE: usize = 3;

#[derive(Default)]
pub struct Code {
    /// What has opened the code that the text is in.
    opening: Option<Run>,
    /// The latest bytes, which may go on.
    run: Option<Run>,
    is_within_line: bool,
}

/// Backticks or tildes in a row.
#[derive(Clone, Copy)]
struct Run {
    byte: u8,
    length: usize,
    begins_line: bool,
}

impl Code {
    pub fn push(&mut self, byte: u8) {
        if let Some(run) = self.run.as_mut().filter(|run| run.byte == byte) {
            run.length += 1;
            return;
        }
        self.opening = self.settled();
        let run = Run { byte, length: 1, begins_line: !self.is_within_line };
        self.run = matches!(byte, b'`' | b'~').then_some(run);
        // A span ends with its paragraph.
        if byte == b'\n' && !self.is_within_line {
            self.opening.take_if(|opening| !opening.is_fence());
        }
        self.is_within_line = byte != b'\n' && (self.is_within_line || !byte.is_ascii_whitespace());
    }

    pub fn is_open(&self) -> bool {
        self.settled().is_some()
    }

    /// Whether the latest bytes have opened a span.
    pub fn has_just_opened(&self) -> bool {
        self.opening.is_none() && self.settled().is_some_and(|run| !run.is_fence())
    }

    /// The opening that stands once the latest run has ended.
    fn settled(&self) -> Option<Run> {
        match (self.opening, self.run) {
            (Some(opening), Some(run)) if run.closes(opening) => None,
            (None, run) => run.filter(|run| run.byte == b'`' || run.is_fence()),
            (opening, _) => opening,
        }
    }
}

impl Run {
    fn is_fence(self) -> bool {
        self.begins_line && self.length >= SHORTEST_FENCE
    }

    fn closes(self, opening: Self) -> bool {
        self.byte == opening.byte
            && (self.length == opening.length
                || (self.length > opening.length && opening.is_fence()))
    }
}

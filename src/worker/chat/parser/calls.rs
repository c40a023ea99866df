//! Reads a run of calls, from its opening to its closing.

use std::collections::VecDeque;

use super::bare::BareValue;
use super::events::{Events, ParseEvent};
use super::format::{Arguments, CallFormat, Kinds, Tools};
use super::pattern::{Byte, Fit, Found, Origin, Pattern, Setting, values};
use super::values::{ValueState, Values, escape_into};

#[derive(Default)]
pub struct Calls {
    step: Step,
    /// Markup that is not whole yet.
    held: Vec<Byte>,
    tool: usize,
    has_parameter: bool,
}

#[derive(Default)]
enum Step {
    #[default]
    Opening,
    Object(Values),
    /// Before a tagged parameter, or the end of those.
    Parameters,
    // These three have the parameter's place in the format.
    Bare(BareValue, usize),
    Value(Values, usize),
    ValueClosing(usize),
    AfterCall,
    Closed,
}

pub struct Reading<'a> {
    pub format: &'a CallFormat,
    pub tools: &'a Tools,
    /// What is still to be read. Bytes that were held for nothing go back to its front.
    pub input: &'a mut VecDeque<Byte>,
    pub events: &'a mut Events,
}

/// Why it reads no more.
#[derive(PartialEq)]
pub enum Halt {
    /// What is held is not its markup.
    Stray,
    TooDeep,
}

impl Calls {
    pub fn push(&mut self, byte: Byte, reading: &mut Reading) -> Result<(), Halt> {
        let keys = &reading.tools.signatures[self.tool].keys;
        match &mut self.step {
            Step::Object(values) | Step::Value(values, _) => {
                match values.push(byte, keys, reading.events.arguments()) {
                    ValueState::More => return Ok(()),
                    ValueState::TooDeep => return Err(Halt::TooDeep),
                    ValueState::DoneBefore => reading.input.push_front(byte),
                    ValueState::Done => {}
                }
                self.step = match self.step {
                    Step::Value(_, parameter) => Step::ValueClosing(parameter),
                    _ => Step::AfterCall,
                };
                Ok(())
            }
            Step::Bare(value, parameter) => {
                let notation = &reading.format.arguments.notation();
                if let Some(delimiter) = value.push(byte, notation, reading.events.arguments()) {
                    put_back(Byte::all(delimiter, Origin::Text).collect(), reading.input);
                    self.step = Step::ValueClosing(*parameter);
                }
                Ok(())
            }
            Step::Closed if byte.is_space() => Ok(()),
            _ => {
                self.held.push(byte);
                self.read_markup(reading)
            }
        }
    }

    /// Writes what is held of a value, when no more comes. Returns whether the calls are closed.
    pub fn finish(&mut self, reading: &mut Reading) -> bool {
        match &mut self.step {
            Step::Object(values) | Step::Value(values, _) => {
                values.finish(reading.events.arguments())
            }
            Step::Bare(value, _) => value.finish(reading.events.arguments()),
            Step::AfterCall => return self.close(reading),
            _ => {}
        }
        matches!(self.step, Step::Closed)
    }

    pub fn has_call(&self) -> bool {
        !matches!(self.step, Step::Opening)
    }

    pub fn into_held(self) -> Vec<Byte> {
        self.held
    }

    fn read_markup(&mut self, reading: &mut Reading) -> Result<(), Halt> {
        let format = reading.format;
        let parameters = format.arguments.parameters();
        let fit = match self.step {
            Step::Opening => self.best(format.openings.iter().map(|first| &first.pattern), reading),
            Step::Parameters => self.parameter(reading),
            Step::ValueClosing(at) => self.best([&parameters[at].closing], reading),
            Step::AfterCall => self.best(&format.next, reading),
            _ => return Err(Halt::Stray),
        };
        match (fit, &self.step) {
            (Err(Fit::SoFar), _) => {}
            (Ok((at, found)), Step::Parameters) => self.begin_value(at, &found, reading),
            (Ok((_, found)), Step::ValueClosing(_)) => self.pass(&found, Step::Parameters, reading),
            (Ok((_, found)), _) => self.begin_call(&found, reading),
            (Err(_), Step::Parameters) => {
                reading.events.arguments().push(b'}');
                self.step = Step::AfterCall;
                put_back(std::mem::take(&mut self.held), reading.input);
            }
            (Err(_), Step::AfterCall) => match self.best([&format.closing], reading) {
                Ok((_, found)) => self.pass(&found, Step::Closed, reading),
                Err(Fit::SoFar) => {}
                Err(_) => return Err(Halt::Stray),
            },
            (Err(_), _) => return Err(Halt::Stray),
        }
        Ok(())
    }

    /// The first that the held bytes fit whole, with its place. Only markup can stand here, so it
    /// counts even if it is spelled.
    fn best<'a>(
        &self,
        patterns: impl IntoIterator<Item = &'a Pattern>,
        reading: &Reading,
    ) -> Result<(usize, Found), Fit> {
        let Tools { names, signatures } = reading.tools;
        let setting = Setting { names, keys: &signatures[self.tool].keys, may_be_spelled: true };
        let mut best = Fit::No;
        for (at, pattern) in patterns.into_iter().enumerate() {
            match pattern.fit(&self.held, setting) {
                Fit::Whole(found) => return Ok((at, found)),
                Fit::SoFar => best = Fit::SoFar,
                Fit::No => {}
            }
        }
        Err(best)
    }

    /// Where a key is its own tag, only a listed one can be told from other markup.
    fn parameter(&self, reading: &Reading) -> Result<(usize, Found), Fit> {
        let parameters = reading.format.arguments.parameters();
        let (at, found) = self.best(parameters.iter().map(|each| &each.opening), reading)?;
        let listed = &reading.tools.signatures[self.tool].parameters;
        let is_listed = || listed.contains_key(&values(&self.held[found.key.clone()]));
        if parameters[at].repeats_key() && !is_listed() { Err(Fit::No) } else { Ok((at, found)) }
    }

    fn pass(&mut self, found: &Found, step: Step, reading: &mut Reading) {
        if let Some(id) = found.id.clone() {
            reading.events.push(ParseEvent::Id(values(&self.held[id])));
        }
        put_back(self.held.split_off(found.length), reading.input);
        self.held.clear();
        self.step = step;
    }

    /// The closing may be held while it is also the start of the next call.
    fn close(&mut self, reading: &mut Reading) -> bool {
        let Ok((_, found)) = self.best([&reading.format.closing], reading) else { return false };
        self.pass(&found, Step::Closed, reading);
        self.held.extend(reading.input.drain(..));
        self.held.iter().all(|byte| byte.is_space())
    }

    fn begin_call(&mut self, found: &Found, reading: &mut Reading) {
        self.tool = found.name.unwrap_or_default();
        self.has_parameter = false;
        reading.events.push(ParseEvent::Call(self.tool));
        let step = match &reading.format.arguments {
            Arguments::Tagged(..) => {
                reading.events.arguments().push(b'{');
                Step::Parameters
            }
            other => Step::Object(Values::new(other.notation())),
        };
        self.pass(found, step, reading);
    }

    fn begin_value(&mut self, at: usize, found: &Found, reading: &mut Reading) {
        let key = values(&self.held[found.key.clone()]);
        let json = reading.events.arguments();
        json.extend(if self.has_parameter { &b",\""[..] } else { b"\"" });
        escape_into(&key, json);
        json.extend(b"\":");
        self.has_parameter = true;

        let arguments = &reading.format.arguments;
        let parameter = &arguments.parameters()[at];
        let kinds = reading.tools.signatures[self.tool].kinds_of(&key);
        let step = match kinds.and(parameter.kinds) {
            kinds if kinds.has(Kinds::STRING) => {
                Step::Bare(BareValue::new(parameter, &key, kinds, found.is_spelled), at)
            }
            _ => Step::Value(Values::new(arguments.notation()), at),
        };
        self.pass(found, step, reading);
    }
}

pub fn put_back(bytes: Vec<Byte>, input: &mut VecDeque<Byte>) {
    bytes.into_iter().rev().for_each(|byte| input.push_front(byte));
}

//! Follows a grammar character by character, with a limit on the work.
//!
//! A state is the set of all stacks that the text so far may have left. Stacks with the same top are
//! merged and equal sets are stored once, so an ambiguous grammar does not double them at each
//! character, and a state that comes again finds its transitions already worked out.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::shared::llama::Symbol;
use crate::shared::protocol::Token;

/// Units of work for one token, or for one mask: some tens of milliseconds.
const FUEL: usize = 1 << 20;
/// Comparing a stack's top with a character is this much cheaper than a unit.
const COMPARISONS_PER_UNIT: usize = 32;
/// Of stacks in all sets together, for one reply.
const MAX_STACKS: usize = 1 << 20;
const MAX_TRANSITIONS: usize = 1 << 18;

/// A set of stacks, by its number.
pub type State = u32;
/// No text leads from it to the grammar's end.
pub const DEAD: State = 0;
/// It holds only the empty stack.
const FINISHED: State = 1;
/// The top of the empty stack. It sorts last.
const BOTTOM: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Stack {
    /// The index of the symbol that comes next.
    top: u32,
    /// Where the text may go on once the rule of that symbol ends.
    below: State,
}

#[derive(Debug, thiserror::Error)]
#[error("the grammar has left recursion, or too many ways to read one text")]
pub struct TooCostly;

struct Rules {
    symbols: Vec<Symbol>,
    /// For each rule, the index of each alternative's first symbol.
    starts: Vec<Vec<u32>>,
    named_tokens: FxHashSet<Token>,
}

/// What leads from one state to another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Input {
    Character(u32),
    /// `None` is any that the grammar does not name, since those are all alike.
    Token(Option<Token>),
    /// Its stacks are added.
    Union(State),
}

impl Rules {
    fn new(symbols: Vec<Symbol>) -> Self {
        let mut starts = vec![vec![0]];
        let mut named_tokens = FxHashSet::default();
        for (next, symbol) in (1..).zip(&symbols) {
            match (symbol, starts.last_mut()) {
                (Symbol::Or, Some(rule)) => rule.push(next),
                (Symbol::End, _) => starts.push(vec![next]),
                (Symbol::Token { token, .. }, _) => _ = named_tokens.insert(*token),
                _ => {}
            }
        }
        starts.pop();
        Self { symbols, starts, named_tokens }
    }

    /// Whether a rule can begin with itself: such are left when the rules that no other begins with
    /// are taken away, one after another.
    fn is_left_recursive(&self) -> bool {
        let first_rules = |rule: usize| {
            self.starts[rule].iter().filter_map(|&start| match self.symbols[start as usize] {
                Symbol::Rule(first) => Some(first as usize),
                _ => None,
            })
        };
        let mut callers = vec![0; self.starts.len()];
        (0..callers.len()).flat_map(first_rules).for_each(|first| callers[first] += 1);
        let mut free: Vec<_> = (0..callers.len()).filter(|&rule| callers[rule] == 0).collect();
        while let Some(rule) = free.pop() {
            for first in first_rules(rule) {
                callers[first] -= 1;
                free.extend((callers[first] == 0).then_some(first));
            }
        }
        callers.iter().any(|&count| count > 0)
    }
}

#[derive(Clone)]
pub struct Automaton {
    rules: Arc<Rules>,
    sets: Vec<Arc<[Stack]>>,
    numbers: FxHashMap<Arc<[Stack]>, State>,
    stacks_stored: usize,
    transitions: FxHashMap<(State, Input), State>,
    fuel: usize,
}

impl Automaton {
    /// Returns the state before any text too.
    pub fn new(symbols: Vec<Symbol>) -> Result<(Self, State), TooCostly> {
        let rules = Rules::new(symbols);
        if rules.is_left_recursive() {
            return Err(TooCostly);
        }
        let root = rules.starts[0].iter().map(|&top| Stack { top, below: FINISHED }).collect();
        let mut automaton = Self {
            rules: Arc::new(rules),
            sets: Vec::new(),
            numbers: FxHashMap::default(),
            stacks_stored: 0,
            transitions: FxHashMap::default(),
            fuel: FUEL,
        };
        automaton.number(Vec::new())?;
        automaton.number(vec![Stack { top: BOTTOM, below: DEAD }])?;
        let start = automaton.expand(root)?;
        Ok((automaton, start))
    }

    /// The limit on work counts from here.
    pub fn refuel(&mut self) {
        self.fuel = FUEL;
        if self.transitions.len() > MAX_TRANSITIONS {
            self.transitions.clear();
        }
    }

    pub fn may_end(&self, state: State) -> bool {
        self.sets[state as usize].last().is_some_and(|stack| stack.top == BOTTOM)
    }

    pub fn after_character(&mut self, state: State, character: u32) -> Result<State, TooCostly> {
        self.transition(state, Input::Character(character))
    }

    /// For a grammar that names the token itself, whatever its spelling.
    pub fn after_token(&mut self, state: State, token: Token) -> Result<State, TooCostly> {
        self.transition(state, Input::Token(self.rules.named_tokens.get(&token).copied()))
    }

    pub fn expects_a_token(&self, state: State) -> bool {
        self.tops(state).any(|(_, symbol)| matches!(symbol, Symbol::Token { .. }))
    }

    /// Whether one of these characters may come next.
    pub fn admits_any(
        &mut self,
        state: State,
        characters: RangeInclusive<u32>,
    ) -> Result<bool, TooCostly> {
        self.spend(self.sets[state as usize].len() / COMPARISONS_PER_UNIT)?;
        Ok(self.tops(state).any(|(_, symbol)| admits(symbol, characters.clone())))
    }

    pub fn either(&mut self, first: State, second: State) -> Result<State, TooCostly> {
        match (first, second) {
            (DEAD, only) | (only, DEAD) => Ok(only),
            _ => self.transition(first, Input::Union(second)),
        }
    }

    fn transition(&mut self, state: State, input: Input) -> Result<State, TooCostly> {
        if let Some(&known) = self.transitions.get(&(state, input)) {
            return Ok(known);
        }
        let next = match input {
            Input::Character(it) => self.advance(state, |symbol| admits(symbol, it..=it)),
            Input::Token(it) => self.advance(state, |symbol| {
                matches!(*symbol, Symbol::Token { token, is_negated } if (Some(token) == it) != is_negated)
            }),
            Input::Union(other) => self.union(&[state, other]),
        }?;
        self.transitions.insert((state, input), next);
        Ok(next)
    }

    fn advance(
        &mut self,
        state: State,
        fits: impl Fn(&Symbol) -> bool,
    ) -> Result<State, TooCostly> {
        self.spend(self.sets[state as usize].len() / COMPARISONS_PER_UNIT)?;
        let moved = self.tops(state).filter(|(_, symbol)| fits(symbol));
        let moved: Vec<_> = moved.map(|(stack, _)| Stack { top: stack.top + 1, ..stack }).collect();
        if moved.is_empty() { Ok(DEAD) } else { self.expand(moved) }
    }

    fn tops(&self, state: State) -> impl Iterator<Item = (Stack, &Symbol)> {
        let stacks = self.sets[state as usize].iter();
        stacks.filter_map(|&stack| Some((stack, self.rules.symbols.get(stack.top as usize)?)))
    }

    /// Enters and leaves rules until every stack waits for input, or is empty.
    fn expand(&mut self, mut pending: Vec<Stack>) -> Result<State, TooCostly> {
        let rules = Arc::clone(&self.rules);
        let mut seen = FxHashSet::default();
        let mut below_each_top: BTreeMap<u32, Vec<State>> = BTreeMap::new();
        while let Some(stack) = pending.pop() {
            if !seen.insert(stack) {
                continue;
            }
            let before = pending.len();
            match rules.symbols.get(stack.top as usize) {
                Some(Symbol::End | Symbol::Or) => pending.extend(&*self.sets[stack.below as usize]),
                Some(&Symbol::Rule(rule)) => {
                    let below = match rules.symbols[stack.top as usize + 1] {
                        // Repetition is recursion at a rule's end, and must not deepen the stack.
                        Symbol::End | Symbol::Or => stack.below,
                        _ => self.number(vec![Stack { top: stack.top + 1, ..stack }])?,
                    };
                    pending.extend(
                        rules.starts[rule as usize].iter().map(|&top| Stack { top, below }),
                    );
                }
                _ => below_each_top.entry(stack.top).or_default().push(stack.below),
            }
            self.spend(1 + pending.len() - before)?;
        }
        let merge = |(top, below): (u32, Vec<State>)| Ok(Stack { top, below: self.union(&below)? });
        let merged = below_each_top.into_iter().map(merge).collect::<Result<_, _>>()?;
        self.number(merged)
    }

    fn union(&mut self, states: &[State]) -> Result<State, TooCostly> {
        if let [only] = *states {
            return Ok(only);
        }
        self.spend(states.iter().map(|&state| self.sets[state as usize].len()).sum())?;
        let mut stacks: Vec<_> =
            states.iter().flat_map(|&state| self.sets[state as usize].iter().copied()).collect();
        stacks.sort_unstable();
        stacks.dedup();
        self.number(stacks)
    }

    /// `stacks` are sorted.
    fn number(&mut self, stacks: Vec<Stack>) -> Result<State, TooCostly> {
        if let Some(&known) = self.numbers.get(&stacks[..]) {
            return Ok(known);
        }
        self.stacks_stored += stacks.len();
        if self.stacks_stored > MAX_STACKS {
            return Err(TooCostly);
        }
        let set = Arc::<[Stack]>::from(stacks);
        let number = self.sets.len() as State;
        self.sets.push(Arc::clone(&set));
        self.numbers.insert(set, number);
        Ok(number)
    }

    fn spend(&mut self, units: usize) -> Result<(), TooCostly> {
        self.fuel = self.fuel.checked_sub(units).ok_or(TooCostly)?;
        Ok(())
    }
}

/// Whether the symbol takes any of these characters.
fn admits(symbol: &Symbol, characters: RangeInclusive<u32>) -> bool {
    let (low, high) = characters.into_inner();
    match symbol {
        Symbol::Character { ranges, is_negated: false } => {
            ranges.iter().any(|range| *range.start() <= high && low <= *range.end())
        }
        // The first character that is not excluded is the lowest, or follows an excluded range.
        Symbol::Character { ranges, is_negated: true } => {
            let after_ranges = ranges.iter().map(|range| range.end().saturating_add(1));
            let mut firsts =
                [low].into_iter().chain(after_ranges.filter(|at| (low..=high).contains(at)));
            firsts.any(|first| !ranges.iter().any(|range| range.contains(&first)))
        }
        _ => false,
    }
}

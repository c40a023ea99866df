//! The machines that a test can run on: the CPU alone, or with simulated cards.

use super::{Family, Home, Tiny};

/// Far more than a tiny model needs.
pub const CARD_MIB: u64 = 4096;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Machine {
    Cpu,
    OneCard,
    TwoCards,
}

impl Machine {
    pub fn cards(self) -> usize {
        self as usize
    }

    pub fn with(self, model: &Tiny) -> Home {
        Home::with(model).with_cards(&vec![CARD_MIB; self.cards()])
    }

    pub fn of(self, family: Family) -> Home {
        self.with(&Tiny::of(family))
    }
}

/// Makes three tests of each function that takes a `Machine`.
macro_rules! on_each_machine {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::support::Machine;

            #[test]
            fn cpu() {
                super::$test(Machine::Cpu);
            }

            #[test]
            fn one_card() {
                super::$test(Machine::OneCard);
            }

            #[test]
            fn two_cards() {
                super::$test(Machine::TwoCards);
            }
        }
    )*};
}
pub(crate) use on_each_machine;

//! llama.cpp writes a repetition out in full, so a short grammar could fill all memory. This works
//! out how large it would become before llama.cpp sees it.

use anyhow::{Result, ensure};

const MAX_SYMBOLS: usize = 1 << 21;
/// Beside its symbols, an optional repeat takes a rule with a name, which weighs as much as these.
const SYMBOLS_PER_RULE: usize = 4;
/// llama.cpp takes a higher bound for none.
const MAX_BOUND: usize = 2000;

pub fn check(text: &str) -> Result<()> {
    let mut characters = text.chars();
    let mut total = 0usize;
    let mut item = 1usize;
    while let Some(character) = characters.next() {
        let mut until = |end: char| {
            let mut is_escaped = false;
            let goes_on = |&next: &char| {
                let was_escaped = is_escaped;
                is_escaped = next == '\\' && !was_escaped && end != '\n';
                was_escaped || next != end
            };
            characters.by_ref().take_while(goes_on).collect::<String>()
        };
        let (required, optional) = match character {
            '*' | '?' => (0, 1),
            '+' => (1, 1),
            '{' => repeats(&until('}'))?,
            _ => {
                item = match character {
                    '"' => until('"').len(),
                    '[' => until(']').len(),
                    '<' => until('>').len().min(1),
                    '#' => {
                        until('\n');
                        item
                    }
                    _ if character.is_whitespace() => item,
                    _ => 1,
                };
                continue;
            }
        };
        total += required * item + optional * (item + SYMBOLS_PER_RULE);
        item = required * item + 1;
        ensure!(total <= MAX_SYMBOLS, "its repetitions come to more than {MAX_SYMBOLS} symbols");
    }
    Ok(())
}

/// The required and the optional repeats of `m`, `m,` or `m,n`.
fn repeats(bounds: &str) -> Result<(usize, usize)> {
    let number = |text: &str| text.trim().parse::<usize>().ok();
    let (min, max) = bounds.split_once(',').unwrap_or((bounds, bounds));
    let min = number(min).unwrap_or(MAX_BOUND).min(MAX_SYMBOLS);
    let max = number(max);
    ensure!(
        max.is_none_or(|max| min <= max),
        "the bounds of {{{bounds:.50}}} are in the wrong order"
    );
    Ok((min, max.filter(|&max| max <= MAX_BOUND).map_or(1, |max| max - min)))
}
